"""The multipart form that carries a recording."""

from collections.abc import AsyncGenerator
from typing import IO, Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field, WithJsonSchema
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from headrace.api.faults import TOO_LARGE
from headrace.api.openai.errors import unsupported
from headrace.errors import RequestError

FORM_TYPE = "multipart/form-data"
FORM_READ = "headrace.form"  # a key of the scope, if the form was read to learn its model
MOST_FIELDS, FIELD_BYTES = 64, 1 << 14
TIMED_FORMATS = ("verbose_json", "srt", "vtt")
UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "chunking_strategy": ("auto",),
    "hotwords": (),
    "include": (),
    "keywords": (),
    "known_speaker_names": (),
    "known_speaker_references": (),
    "languages": (),
    "length_penalty": ("1", "1.0"),
    "max_completion_tokens": (),
    "n": ("1",),
    "to_language": (),
    "use_beam_search": ("false", "False"),
    "vllm_xargs": (),
}
"""Fields that would change the answer, each with the values at which it changes nothing."""


class SamplingForm(BaseModel):
    """The fields that are those of `SamplingParams`, by name and by meaning."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None


class TranscriptionForm(SamplingForm):
    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False
    timestamp_granularities: Annotated[list[Literal["segment"]], Field(fail_fast=True)] = []

    @property
    def timed(self) -> bool:
        return self.response_format in TIMED_FORMATS

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SamplingForm.model_fields}


class _Parser(MultiPartParser):
    """Its base takes a body that stops early for a whole one, and drops the last part."""

    ended = False

    def on_end(self) -> None:
        self.ended = True


async def read_form(request: Request, most_bytes: int) -> tuple[TranscriptionForm, IO[bytes]]:
    """The caller closes the file. All but a small one is on disk, with no name."""
    if FORM_READ in request.scope:
        form, file = request.scope[FORM_READ]
        return form, file
    headers = request.headers
    if not headers.get("content-type", "").lower().startswith(FORM_TYPE):
        raise RequestError(f"Send the recording as the field file of a {FORM_TYPE} body.", "file")
    # Any web page may post a form to a server on its reader's machine, but not with this header.
    if headers.get("sec-fetch-site") == "cross-site" and "authorization" not in headers:
        raise RequestError("A page of another site must send an Authorization header.")
    too_large = RequestError(
        f"file is larger than {most_bytes} bytes, the server's max_audio_bytes.", "file", TOO_LARGE
    )

    async def body() -> AsyncGenerator[bytes, None]:
        left = most_bytes + MOST_FIELDS * FIELD_BYTES
        async for chunk in request.stream():
            if (left := left - len(chunk)) < 0:
                raise too_large
            yield chunk

    parser = _Parser(
        headers, body(), max_files=1, max_fields=MOST_FIELDS, max_part_size=FIELD_BYTES
    )
    try:
        parts = await parser.parse()
    except MultiPartException as error:
        raise RequestError(f"The form cannot be read: {error.message}") from None
    try:
        if not parser.ended:
            raise RequestError("The form cannot be read: it ends before its closing boundary.")
        if not isinstance(upload := parts.get("file"), UploadFile):
            raise RequestError("file must be an uploaded file, with a file name.", "file")
        if (upload.size or 0) > most_bytes:
            raise too_large
        return _check(parts), upload.file
    except BaseException:
        await parts.close()
        raise


def _check(parts: FormData) -> TranscriptionForm:
    fields: dict[str, Any] = {}
    for key, value in parts.multi_items():
        name = key.partition("[")[0]  # an entry of a list or of an object
        if value == "":
            continue
        if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            raise unsupported(name)
        listed = name == "timestamp_granularities"
        fields[name] = [*fields.get(name, ()), value] if listed else value
    try:
        form = TranscriptionForm.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        name, problem = str(fault["loc"][0]), fault["msg"][0].lower() + fault["msg"][1:]
        raise RequestError(f"{name} is not valid: {problem}.", name) from None
    if form.stream and form.timed:
        raise RequestError("stream needs a response_format of json or text.", "stream")
    if form.timestamp_granularities and not form.timed:
        raise RequestError(
            "timestamp_granularities needs a response_format of verbose_json.",
            "timestamp_granularities",
        )
    return form
