"""The asyncio API, on which the server is built."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any, Self

from headrace.config.checking import build_settings
from headrace.config.engine import EngineConfig
from headrace.frontend.dispatcher import Dispatcher
from headrace.frontend.gate import Prompt
from headrace.frontend.lora import LoRARequest, adapted
from headrace.frontend.outputs import (
    CompletionOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    fold,
    snapshot,
)
from headrace.frontend.params import RequestOutputKind, SamplingParams
from headrace.frontend.pooling.params import PoolingParams, read_options
from headrace.frontend.pooling.running import pool
from headrace.frontend.streams import Streams
from headrace.protocol.pooling import Task


class AsyncLLM:
    """A model that serves many tasks at once. It takes the same settings as `LLM`.

    The constructor blocks until the model has loaded. Use it from one event loop at a time.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        dispatcher = Dispatcher(build_settings(EngineConfig, {"model": model, **settings}))
        self._streams = Streams(dispatcher)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream one request's outputs. Closing or cancelling the stream aborts the request."""
        gate = self._streams.dispatcher.gate
        params = SamplingParams() if sampling_params is None else sampling_params
        has_images = isinstance(prompt, Mapping) and "multi_modal_data" in prompt
        if has_images or (isinstance(params, SamplingParams) and params.structured_outputs):
            job = await asyncio.to_thread(gate.check, prompt, params, priority)
        else:
            job = gate.check(prompt, params, priority)
        if lora_request is not None:
            adapter_of = self._streams.dispatcher.adapters.adapter_of
            job = adapted(job, await asyncio.to_thread(adapter_of, lora_request))
        kind = job.params.output_kind
        answers = [CompletionOutput(index) for index in range(job.params.n)]
        with self._streams.open(request_id or uuid.uuid4().hex, job) as stream:
            listed = None
            async for output in stream:
                if output.prompt_logprobs:
                    output.prompt_logprobs = listed = listed or list(output.prompt_logprobs)
                if kind is RequestOutputKind.DELTA:
                    yield output
                    continue
                for delta in output.outputs:
                    fold(answers[delta.index], delta)
                if output.finished or kind is RequestOutputKind.CUMULATIVE:
                    yield replace(output, outputs=[snapshot(answer) for answer in answers])

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        pooling_task: Task | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """As `LLM.encode`, for one prompt. The stream has one item, and cancelling it aborts."""
        reading = read_options(truncate_prompt_tokens, tokenization_kwargs)
        job = self._streams.dispatcher.pooling.check(
            pooling_task, [prompt], pooling_params, reading
        )
        (result,) = await pool(self._streams, job, name := request_id or uuid.uuid4().hex)
        output = PoolingOutput(result.data.copy())
        yield PoolingRequestOutput(name, output, result.tokens, result.cached_tokens)

    async def abort(self, request_id: str) -> None:
        """End a request, if it is still running. Its stream ends with the finish reason "abort"."""
        self._streams.abort(request_id)

    def close(self) -> None:
        self._streams.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
