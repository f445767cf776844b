"""The OpenAPI document. Routes parse their own bodies, so FastAPI has to be told what they take."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from headrace import __version__
from headrace.api.anthropic.errors import is_anthropic_path
from headrace.api.anthropic.request import CountRequest, MessageRequest
from headrace.api.openai.chat import ChatRequest
from headrace.api.openai.completions import CompletionRequest
from headrace.api.openai.lora import LoadRequest, UnloadRequest
from headrace.api.openai.pooling import ROUTES as POOLING_ROUTES
from headrace.api.openai.responses.request import ResponsesRequest
from headrace.api.openai.tokenizing import DetokenizeRequest, TokenizeRequest
from headrace.api.openai.transcription_form import FORM_TYPE, TranscriptionForm
from headrace.serving.auth import OPEN_PATHS

Json = dict[str, Any]

BODIES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessageRequest,
    "/v1/messages/count_tokens": CountRequest,
    "/v1/audio/transcriptions": TranscriptionForm,
    "/v1/audio/translations": TranscriptionForm,
    "/v1/load_lora_adapter": LoadRequest,
    "/v1/unload_lora_adapter": UnloadRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
    **{path: body for path, (body, _) in POOLING_ROUTES.items()},
}
"""Every POST route is here, or the document cannot be written."""

JSON_OBJECT = {"application/json": {"schema": {"type": "object"}}}
EVENTS: Json = {"text/event-stream": {}}
NOT_JSON: dict[str, Json] = {"/health": {}, "/ready": {}} | {
    path: {"text/plain": {}}
    for path in ("/metrics", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
}
KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class OpenAIErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: str
    error: AnthropicErrorDetail


class _ShortNames(GenerateJsonSchema):
    """Records of the same name are told apart by their modules, whose paths all begin alike."""

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name.removeprefix("headrace.api."))


def openapi_document(app: FastAPI, keyed: bool) -> Json:
    paths = get_openapi(title="Headrace", version=__version__, routes=app.routes)["paths"]
    models: list[type[BaseModel]] = [*BODIES.values(), OpenAIError, AnthropicError]
    references, definitions = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/components/schemas/{model}",
        schema_generator=_ShortNames,
    )

    def content(model: type[BaseModel]) -> Json:
        kind = FORM_TYPE if model is TranscriptionForm else "application/json"
        return {kind: {"schema": references[model, "validation"]}}

    for path, operations in paths.items():
        error = AnthropicError if is_anthropic_path(path) else OpenAIError
        for method, operation in operations.items():
            answer = NOT_JSON.get(path, JSON_OBJECT)
            if method == "post":
                body = BODIES[path]
                operation["requestBody"] = {"required": True, "content": content(body)}
                if "stream" in body.model_fields:
                    answer = answer | EVENTS
                if body is TranscriptionForm:
                    answer = answer | {"text/plain": {}, "text/vtt": {}}
            operation["responses"] = {
                "200": {"description": "The answer.", "content": answer},
                "default": {"description": "A refusal or a failure.", "content": content(error)},
            }
            if keyed and path not in OPEN_PATHS:
                operation["security"] = [{scheme: []} for scheme in KEY_SCHEMES]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": KEY_SCHEMES},
    }
