"""The tokenizer's routes, in vLLM's shapes, for clients that have no copy of the tokenizer."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from headrace.api.backend import Backend
from headrace.api.http import Body, json_response, read_request
from headrace.api.openai.chat import Message
from headrace.api.openai.completions import Tokens
from headrace.api.openai.errors import refusal, unsupported
from headrace.api.openai.request import one_of
from headrace.errors import RequestError
from headrace.frontend.chat.request import ChatRequest
from headrace.frontend.params import SamplingParams
from headrace.frontend.tokenizing import detokenize, tokenize


class TokenizeRequest(BaseModel):
    """Holds either a prompt or messages."""

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Field(fail_fast=True)] | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Annotated[str | dict[str, Any], one_of("a string or an object")] = "auto"
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    chat_template: SkipJsonSchema[Any] = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def text_or_chat(self) -> str | ChatRequest:
        if self.chat_template is not None:  # as in chat: it is a program, and could run for ever
            raise unsupported("chat_template")
        if self.prompt is not None and self.messages is None:
            return self.prompt
        if self.prompt is not None or self.messages is None:
            raise RequestError("Send either prompt or messages.", "prompt")
        return ChatRequest(
            messages=[message.for_template() for message in self.messages],
            params=SamplingParams(),
            tools=self.tools,
            tool_choice=self.tool_choice,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class DetokenizeRequest(BaseModel):
    model: str | None = None
    tokens: Tokens


def tokenizer_routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    async def answer(
        request: Request, kind: type[Body], reply: Callable[[Body], Response]
    ) -> Response:
        try:
            return await read_request(request, kind, reply, backend.takes_images)
        except RequestError as error:
            return refusal(error)

    def tokens_of(body: TokenizeRequest) -> Response:
        backend.check_model(body.model)
        dispatcher = backend.dispatcher
        tokens = tokenize(dispatcher.gate, body.text_or_chat(), body.add_special_tokens)
        spelling = dispatcher.gate.tokenizer_for("prompt").spelling
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": dispatcher.capacity.max_model_len,
                "tokens": tokens,
                "token_strs": list(map(spelling, tokens)) if body.return_token_strs else None,
            }
        )

    def text_of(body: DetokenizeRequest) -> Response:
        backend.check_model(body.model)
        return json_response({"prompt": detokenize(backend.dispatcher.gate, body.tokens, "tokens")})

    @router.post("/tokenize", name="tokenize")
    async def to_tokens(request: Request) -> Response:
        return await answer(request, TokenizeRequest, tokens_of)

    @router.post("/detokenize", name="detokenize")
    async def to_text(request: Request) -> Response:
        return await answer(request, DetokenizeRequest, text_of)

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        try:
            backend.check_model(next(iter(backend.offered), None))
            tokenizer = backend.dispatcher.gate.tokenizer_for("tokenizer_info")
        except RequestError as error:
            return refusal(error)
        # lm-eval takes a server whose answer lacks eos_token for one with no tokenizer routes.
        named = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | tokenizer.named_tokens
        return json_response(named | {"chat_template": tokenizer.template.source})

    return router
