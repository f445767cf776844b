"""What every network API runs its requests on."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager

from headrace.api.faults import MODEL_NOT_FOUND
from headrace.errors import EngineError, RequestError
from headrace.frontend.chat.events import Event
from headrace.frontend.chat.prepare import PreparedChat, chat_prompt, prepare_chat
from headrace.frontend.chat.request import ChatRequest
from headrace.frontend.gate import Job
from headrace.frontend.lora import adapted
from headrace.frontend.outputs import CompletionOutput, RequestOutput
from headrace.frontend.params import SamplingParams
from headrace.frontend.pooling.job import PoolingJob, Result
from headrace.frontend.pooling.running import pool
from headrace.frontend.streams import Streams
from headrace.protocol.lora import Adapter

Deliver = Callable[[int, RequestOutput], Awaitable[None]]
"""Takes a job's position in its batch, and what is new of that job."""
DeliverEvents = Callable[[list[Event]], Awaitable[None]]
"""Takes the events that are new, of which there is at least one."""
Observe = Callable[[Job, float], AbstractContextManager[Callable[[RequestOutput], None]]]
"""Takes a job and the monotonic time of its arrival, and is shown its outputs while it runs."""


class Backend:
    """One model, under the names that clients know it by. Answers carry the first."""

    def __init__(self, names: Sequence[str], streams: Streams, observe: Observe) -> None:
        self.name, self.names = names[0], tuple(dict.fromkeys(names))
        self.created = int(time.time())
        self.dispatcher = streams.dispatcher
        self._streams, self._observe = streams, observe
        self.adapters: dict[str, Adapter] = {}  # by the name that requests give as their model
        self._adapter: Adapter | None = None

    def serving(self, model: str | None) -> "Backend":
        """The backend to run a request on. An adapter's answers carry its own name."""
        if model and (adapter := self.adapters.get(model)):
            view = copy.copy(self)
            view.name, view._adapter = model, adapter
            return view
        if model and model not in self.names:
            served = ", ".join(map(repr, [*self.names, *self.adapters]))
            message = f"There is no model {model!r} here. This server has {served}."
            raise RequestError(message, "model", MODEL_NOT_FOUND)
        return self

    def check_model(self, model: str | None) -> None:
        """A request may leave the model out."""
        self.serving(model)

    def check_alive(self) -> None:
        if failure := self.dispatcher.engine.failure:
            raise EngineError(failure)

    @property
    def failure_status(self) -> int:
        """For an `EngineError` over HTTP: whether the engine has stopped, or one request failed."""
        return 503 if self.dispatcher.engine.failure else 500

    @property
    def takes_images(self) -> bool:
        """Then even a short request may wait for a download, or refer to a stored one that does."""
        return self.dispatcher.gate.takes_images

    def prepare_chat(self, request: ChatRequest) -> PreparedChat:
        """Raises `RequestError` or `EngineError`. It tokenizes, so call it in `read_request`."""
        self.check_alive()
        return prepare_chat(self.dispatcher.gate, request)

    def chat_tokens(self, request: ChatRequest) -> list[int]:
        """The prompt that `prepare_chat` would make, even if it is too long to run."""
        tokens: list[int] = chat_prompt(self.dispatcher.gate, request)["prompt_token_ids"]
        return tokens

    async def run_chat(
        self, name: str, chat: PreparedChat, arrived: float, deliver: DeliverEvents
    ) -> None:
        """Run a chat whose `n` is 1. It fails and is cancelled as `run` is."""
        reader = chat.reader()

        async def read(position: int, output: RequestOutput) -> None:
            (delta,) = output.outputs
            if events := reader.read(output, delta):
                await deliver(events)

        await self.run(name, [chat.job], arrived, read)

    async def pool(self, job: PoolingJob, arrived: float) -> list[Result]:
        """Run a pooling job, each input of which counts as an answer with no tokens."""
        with self._observe(Job(None, SamplingParams(), job.requests), arrived) as record:
            results = await pool(self._streams, job)
            tokens = [token for each in job.inputs for token in each.tokens]
            ends = [CompletionOutput(at, finish_reason="stop") for at in range(len(job.inputs))]
            record(RequestOutput("", None, tokens, outputs=ends))
        return results

    def abort(self, name: str) -> bool:
        """End the run of a single job, whose answers say "abort". Returns whether it was found."""
        return self._streams.abort(f"{name}-0")

    async def run(self, name: str, jobs: Sequence[Job], arrived: float, deliver: Deliver) -> None:
        """Run jobs side by side. If one fails, or the caller is cancelled, all are aborted."""

        async def follow(position: int, job: Job) -> None:
            with (
                self._streams.open(f"{name}-{position}", job) as stream,
                self._observe(job, arrived) as record,
            ):
                async for output in stream:
                    record(output)
                    await deliver(position, output)

        try:
            async with asyncio.TaskGroup() as group:
                for position, job in enumerate(jobs):
                    group.create_task(follow(position, adapted(job, self._adapter)))
        except* EngineError as failures:
            raise failures.exceptions[0] from None
