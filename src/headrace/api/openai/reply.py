"""Runs a checked request and sends its answer, as server-sent events or folded into one body."""

import time
import uuid
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.api import sse
from headrace.api.backend import Backend
from headrace.api.http import json_response, while_connected
from headrace.api.openai.errors import error_body, error_response
from headrace.api.openai.logprobs import prompt_logprobs
from headrace.api.openai.request import GenerationRequest
from headrace.api.pings import pinging
from headrace.api.tenancy.visit import current_visit
from headrace.api.threads import written
from headrace.errors import EngineError
from headrace.frontend.gate import Job
from headrace.frontend.outputs import CompletionOutput, RequestOutput, fold

Json = dict[str, Any]
Asked = TypeVar("Asked", bound=GenerationRequest)


class Reply(Response, ABC, Generic[Asked]):
    """A subclass checks its kind of request, and says how a choice is written."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, backend: Backend, request: Asked, arrived: float) -> None:
        super().__init__()
        request.check_served_by(backend)
        self.backend, self.request, self._arrived = backend, request, arrived
        self._head: Json = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if request.stream else self.OBJECT,
            "created": int(time.time()),
            "model": backend.name,
        }
        self._jobs = self.make_jobs()
        current_visit().expect(sum(len(job.requests) for job in self._jobs))
        self._latest: dict[int, RequestOutput] = {}  # by the prompt's position in the batch
        self._unsent: dict[int, CompletionOutput] = {}  # by choice
        self._begun: set[int] = set()
        self._prompt_tokens = sum(len(job.requests[0].prompt) for job in self._jobs)
        self._generated = self._cached = 0

    @abstractmethod
    def make_jobs(self) -> list[Job]:
        """One job a prompt, or a `RequestError`."""

    @abstractmethod
    def write_choice(
        self, body: Json, choice: Json, output: RequestOutput, delta: CompletionOutput, first: bool
    ) -> None:
        """Add what is particular to the route. `first` marks the choice's first delta."""

    def prompt_fields(self, output: RequestOutput) -> Json:
        """vLLM's extensions that describe the prompt, as far as they were asked for."""
        fields: Json = {}
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs or [])
        return fields

    async def gather(self, position: int, output: RequestOutput) -> None:
        """Fold new deltas into those that have yet to be sent."""
        earlier, self._latest[position] = self._latest.get(position), output
        self._cached += output.num_cached_tokens - (earlier.num_cached_tokens if earlier else 0)
        for delta in output.outputs:
            self._generated += len(delta.token_ids)
            index = position * self.request.n + delta.index
            if index in self._unsent:
                fold(self._unsent[index], delta)
            else:
                self._unsent[index] = delta

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self.request.stream else self._whole(scope, receive, send)
        await while_connected(receive, work)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.backend.run(self._head["id"], self._jobs, self._arrived, self.gather)
        except EngineError as error:
            response = error_response(self.backend.status_of(error), str(error))
        else:
            body = await self._take(sorted(self._unsent))
            response = json_response(body | {"usage": self.usage()})
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await sse.begin(send)
        last = b""
        try:
            with pinging(send) as noting:
                deliver = partial(self._send_chunks, noting)
                await self.backend.run(self._head["id"], self._jobs, self._arrived, deliver)
        except EngineError as error:
            last = sse.event(error_body(500, str(error)))
        else:
            if self.request.stream_options.include_usage:
                last = sse.event(self._head | {"choices": [], "usage": self.usage()})
        await sse.end(send, last + b"data: [DONE]\n\n")

    async def _send_chunks(self, send: Send, position: int, output: RequestOutput) -> None:
        await self.gather(position, output)
        params = self._jobs[position].params
        if params.prompt_logprobs is not None and not (output.prompt_logprobs or output.finished):
            return  # they open every choice, and only the first one computes them
        own = [index for index in self._unsent if index // params.n == position]
        chunks = [await self._take([index]) for index in own]
        if self.request.stream_options.continuous_usage_stats:
            usage = self.usage()  # after the waits, in which other prompts may have sent theirs
            chunks = [chunk | {"usage": usage} for chunk in chunks]
        await sse.write(send, b"".join(map(sse.event, chunks)))

    async def _take(self, indexes: list[int]) -> Json:
        """A body with whatever is unsent of these choices."""
        deltas, scored = {}, 0
        for index in indexes:
            deltas[index] = self._unsent.pop(index)
            scored += len(deltas[index].logprobs or ())
            if index not in self._begun:
                scored += len(self._latest[index // self.request.n].prompt_logprobs or ())
        return await written(partial(self._write, deltas), scored)

    def _write(self, deltas: dict[int, CompletionOutput]) -> Json:
        body: Json = self._head | {"choices": []}
        for index, delta in deltas.items():
            choice: Json = {
                "index": index,
                "logprobs": None,
                "finish_reason": delta.finish_reason,
                "stop_reason": delta.stop_reason,
            }
            if self.request.return_token_ids:
                choice["token_ids"] = delta.token_ids
            output = self._latest[index // self.request.n]
            self.write_choice(body, choice, output, delta, index not in self._begun)
            self._begun.add(index)
            body["choices"].append(choice)
        return body

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
