"""The LoRA adapters that a server starts with, and the routes that load and unload others."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse

from headrace.api.backend import Backend
from headrace.api.faults import MODEL_NOT_FOUND
from headrace.api.http import read_request
from headrace.api.openai.errors import refusal
from headrace.api.threads import in_thread
from headrace.errors import RequestError, StartupError
from headrace.models.lora.files import CONFIG, WEIGHTS

Text = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]


class UnloadRequest(BaseModel):
    lora_name: Text


class LoadRequest(UnloadRequest):
    lora_path: Text
    load_inplace: bool = False


class Module(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of lora_modules. A server has one base, so its name decides nothing."""

    name: str
    path: str
    base_model_name: str | None = None


def read_module(entry: str) -> tuple[str, str]:
    """The name and the path in an entry of lora_modules."""
    name, _, path = entry.partition("=")
    if entry.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(entry, type=Module)
        except msgspec.DecodeError as error:
            raise StartupError(
                f"lora_modules holds {entry!r}, which is not valid: {error}."
            ) from None
        name, path = module.name, module.path
    if not (name and path):
        raise StartupError(f"lora_modules holds {entry!r}. Write it as NAME=PATH.")
    return name, path


def load_modules(backend: Backend, entries: Sequence[str]) -> None:
    for name, path in map(read_module, entries):
        try:
            _check_name(backend, name, replacing=False)
            backend.adapters[name] = backend.dispatcher.adapters.check(name, path, "lora_modules")
        except RequestError as error:
            raise StartupError(str(error)) from None


def lora_routes(backend: Backend, allowed: str) -> APIRouter:
    """Requests that are running keep the adapter that they began with."""
    router, root = APIRouter(prefix="/v1"), Path(os.path.realpath(os.path.expanduser(allowed)))  # noqa: PTH111
    if not backend.dispatcher.config.enable_lora:
        raise StartupError("allowed_lora_path needs enable_lora to be set.")
    if not os.path.isdir(root):  # noqa: PTH112
        raise StartupError(f"allowed_lora_path is {allowed}, which is not a folder.")

    @router.post("/load_lora_adapter")
    async def load(request: Request) -> Response:
        try:
            body = await read_request(request, LoadRequest, lambda body: body)
            name, check = body.lora_name, backend.dispatcher.adapters.check
            adapter = await in_thread(
                lambda: check(name, _within(root, body.lora_path), "lora_path"), True
            )
            _check_name(backend, name, body.load_inplace)
        except RequestError as error:
            return refusal(error)
        backend.adapters[name] = adapter
        return PlainTextResponse(f"Loaded the LoRA adapter {name!r}.")

    @router.post("/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        try:
            name = (await read_request(request, UnloadRequest, lambda body: body)).lora_name
            if backend.adapters.pop(name, None) is None:
                message = f"There is no LoRA adapter {name!r} here."
                raise RequestError(message, "lora_name", MODEL_NOT_FOUND)
        except RequestError as error:
            return refusal(error)
        return PlainTextResponse(f"Unloaded the LoRA adapter {name!r}.")

    return router


def _check_name(backend: Backend, name: str, replacing: bool) -> None:
    if name in backend.names:
        raise RequestError(f"{name!r} is a name of the base model. Choose another.", "lora_name")
    if name in backend.adapters and not replacing:
        raise RequestError(f"A LoRA adapter named {name!r} is loaded already.", "lora_name")


def _within(root: Path, given: str) -> str:
    """One answer for all that is outside or missing, so that it tells nothing of other files."""
    folder = root / given
    real = [Path(os.path.realpath(folder / name)) for name in (".", CONFIG, WEIGHTS)]
    if not all(path.is_relative_to(root) for path in real) or not os.path.isdir(real[0]):  # noqa: PTH112
        raise RequestError("lora_path must be a folder within allowed_lora_path.", "lora_path")
    return str(real[0])
