"""POST /v1/completions."""

from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any

from pydantic import Field, StrictInt

from headrace.api.backend import Backend
from headrace.api.faults import wire_names
from headrace.api.openai.logprobs import completion_logprobs, token_text
from headrace.api.openai.reply import Json, Reply
from headrace.api.openai.request import GenerationRequest, one_of
from headrace.errors import RequestError
from headrace.frontend.gate import Job
from headrace.frontend.outputs import CompletionOutput, Logprobs, RequestOutput

# A short body must not be able to ask for millions of answers.
MOST_CHOICES = 4096

Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
TokenBatch = Annotated[list[Tokens], Field(fail_fast=True)]


class CompletionRequest(GenerationRequest):
    UNSUPPORTED = GenerationRequest.UNSUPPORTED | {
        "add_special_tokens": [True],
        "prompt_embeds": [],
        "suffix": [""],
    }

    prompt: Annotated[
        str | Tokens | Texts | TokenBatch, one_of("text, token ids, or a list of either")
    ]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: int | None = None
    echo: bool = False


class CompletionReply(Reply[CompletionRequest]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, backend: Backend, request: CompletionRequest, arrived: float) -> None:
        super().__init__(backend, request, arrived)
        self._offsets: dict[int, int] = {}  # where each choice's next token begins

    def make_jobs(self) -> list[Job]:
        request, gate = self.request, self.backend.dispatcher.gate
        batch: Any = request.prompt
        if isinstance(batch, str) or not batch or isinstance(batch[0], int):
            batch = [batch]
        if len(batch) > 1 and len(batch) * request.n > MOST_CHOICES:
            raise RequestError(
                f"prompt holds {len(batch)} prompts and n is {request.n}, but one request may "
                f"have at most {MOST_CHOICES} choices.",
                "prompt",
            )
        # The engine scores a prompt on its way to a token, so max_tokens 0 makes one and drops it.
        params = request.sampling_params(
            max_tokens=request.max_tokens or 1, logprobs=request.logprobs
        )
        names = {}
        if request.echo and request.prompt_logprobs is None:
            params.prompt_logprobs, names = request.logprobs, {"prompt_logprobs": "logprobs"}
        salt = {"cache_salt": request.cache_salt}
        prompts = [
            {"prompt" if isinstance(each, str) else "prompt_token_ids": each, **salt}
            for each in batch
        ]
        with wire_names(names | request.format_names):
            return [
                gate.check(
                    p, params, request.priority, must_fit=True, prompt_only=not request.max_tokens
                )
                for p in prompts
            ]

    async def gather(self, position: int, output: RequestOutput) -> None:
        if self.request.max_tokens == 0:
            output.outputs = [
                CompletionOutput(delta.index, finish_reason="length") for delta in output.outputs
            ]
        await super().gather(position, output)

    def write_choice(
        self, body: Json, choice: Json, output: RequestOutput, delta: CompletionOutput, first: bool
    ) -> None:
        echo = first and self.request.echo
        echoed = (output.prompt or self._decode(output.prompt_token_ids) or "") if echo else ""
        choice["text"] = echoed + delta.text
        if first:
            choice |= self.prompt_fields(output)
        if self.request.logprobs is None:
            return
        positions: Iterable[Logprobs] = delta.logprobs or ()
        unscored = None
        if echo:
            positions = chain(filter(None, output.prompt_logprobs or ()), positions)
            token = output.prompt_token_ids[0]
            unscored = token_text(token, self._decode([token]))
        offset = self._offsets.get(choice["index"], 0)
        choice["logprobs"] = completion_logprobs(positions, offset, unscored)
        self._offsets[choice["index"]] = offset + sum(map(len, choice["logprobs"]["tokens"]))

    def _decode(self, tokens: list[int]) -> str | None:
        tokenizer = self.backend.dispatcher.tokenizer
        return tokenizer.decode(tokens) if tokenizer else None
