"""What every network API runs its requests on."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
)
from typing import Protocol

from headrace.api.faults import TimedOut, no_such_model
from headrace.api.tenancy.tenant import Tenant
from headrace.api.tenancy.visit import current_visit
from headrace.errors import EngineError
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
from headrace.frontend.tenancy import owned
from headrace.protocol.lora import Adapter
from headrace.protocol.request import Request

Deliver = Callable[[int, RequestOutput], Awaitable[None]]
"""Takes a job's position in its batch, and what is new of that job."""
DeliverEvents = Callable[[list[Event]], Awaitable[None]]
"""Takes the events that are new, of which there is at least one."""
Observe = Callable[[Job, float], AbstractContextManager[Callable[[RequestOutput], None]]]
"""Takes a job and the monotonic time of its arrival, and is shown its outputs while it runs."""


class Lender(Protocol):
    """A server's models: one `Backend`, or several that come and go."""

    def lend(self, model: str | None) -> AbstractAsyncContextManager["Backend"]: ...

    def abort(self, name: str) -> bool: ...


class Backend:
    """One model, under the names that clients know it by. Answers carry the first."""

    def __init__(self, names: Sequence[str], streams: Streams, observe: Observe) -> None:
        self.name, self.names = names[0], tuple(dict.fromkeys(names))
        self.created = int(time.time())
        self.dispatcher = streams.dispatcher
        self._streams, self._observe = streams, observe
        self.adapters: dict[str, Adapter] = {}  # by the name that requests give as their model
        self._adapter: Adapter | None = None

    @property
    def offered(self) -> list[str]:
        return current_visit().tenant.offered(self.names, [*self.adapters])

    def serving(self, model: str | None) -> "Backend":
        """The backend to run a request on. An adapter's answers carry its own name."""
        may_use = current_visit().tenant.may_use
        if model and (adapter := self.adapters.get(model)) and may_use(model):
            view = copy.copy(self)
            view.name, view._adapter = model, adapter
            return view
        if (model and model not in self.names) or not any(map(may_use, self.names)):
            raise no_such_model(model, self.offered)
        return self

    def lend(self, model: str | None) -> AbstractAsyncContextManager["Backend"]:
        return nullcontext(self)

    def check_model(self, model: str | None) -> None:
        """A request may leave the model out."""
        self.serving(model)

    def check_alive(self) -> None:
        if failure := self.dispatcher.engine.failure:
            raise EngineError(failure)

    def status_of(self, error: EngineError) -> int:
        """Over HTTP: whether time ran out, the engine has stopped, or one request failed."""
        if isinstance(error, TimedOut):
            return 504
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
        tenant = current_visit().tenant
        if tenant.name:
            inputs = [each._replace(request=_owned(each.request, tenant)) for each in job.inputs]
            job = job._replace(inputs=inputs)
        tenant.count_tokens(prompt=job.token_count)
        with self._observe(Job(None, SamplingParams(), job.requests), arrived) as record:
            async with _in_time():
                results = await pool(self._streams, job)
            tenant.usage.cached_tokens += sum(each.cached_tokens for each in results)
            tokens = [token for each in job.inputs for token in each.tokens]
            ends = [CompletionOutput(at, finish_reason="stop") for at in range(len(job.inputs))]
            record(RequestOutput("", None, tokens, outputs=ends))
        return results

    def abort(self, name: str) -> bool:
        """End the run of a single job, whose answers say "abort". Returns whether it was found."""
        return self._streams.abort(f"{name}-0")

    async def run(self, name: str, jobs: Sequence[Job], arrived: float, deliver: Deliver) -> None:
        """Run jobs side by side. If one fails, or the caller is cancelled, all are aborted."""
        tenant = current_visit().tenant

        async def follow(position: int, job: Job) -> None:
            if tenant.name:
                job = job._replace(requests=[_owned(each, tenant) for each in job.requests])
            with (
                self._streams.open(f"{name}-{position}", job) as stream,
                self._observe(job, arrived) as record,
            ):
                tenant.count_tokens(prompt=len(job.requests[0].prompt))
                cached = 0
                try:
                    async for output in stream:
                        tenant.count_tokens(0, sum(len(each.token_ids) for each in output.outputs))
                        cached = output.num_cached_tokens
                        record(output)
                        await deliver(position, output)
                finally:
                    tenant.count_tokens(completion=stream.unread_tokens)
                    tenant.usage.cached_tokens += cached

        try:
            async with _in_time(), asyncio.TaskGroup() as group:
                for position, job in enumerate(jobs):
                    group.create_task(follow(position, adapted(job, self._adapter)))
        except* EngineError as failures:
            raise failures.exceptions[0] from None


def _owned(request: Request, tenant: Tenant) -> Request:
    return owned(request, tenant.name, tenant.weight)


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    visit = current_visit()
    try:
        async with asyncio.timeout(visit.seconds_left):
            yield
    except TimeoutError:
        seconds = visit.limits.request_timeout
        raise TimedOut(f"The request passed the server's request_timeout of {seconds} s.") from None
