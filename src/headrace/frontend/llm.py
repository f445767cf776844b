"""The blocking Python API."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Integral
from typing import Any, Self

from tqdm.auto import tqdm

from headrace.config.checking import build_settings
from headrace.config.engine import EngineConfig
from headrace.errors import EngineError, RequestError
from headrace.frontend.dispatcher import Dispatcher
from headrace.frontend.gate import Job, Prompt
from headrace.frontend.generation import Generation
from headrace.frontend.lora import LoRARequest, adapted
from headrace.frontend.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    Output,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from headrace.frontend.params import SamplingParams
from headrace.frontend.pooling.gate import pair_up
from headrace.frontend.pooling.params import PoolingParams, Reading, read_options
from headrace.frontend.pooling.running import Check, parts, pipeline
from headrace.frontend.template import Message
from headrace.protocol.pooling import Task

logger = logging.getLogger(__name__)


class LLM:
    """A model, running in a process of its own. `settings` are listed in docs/settings.md.

    The device is freed by `close`, at the end of a `with` block, or when the object is collected.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._dispatcher = Dispatcher(build_settings(EngineConfig, {"model": model, **settings}))
        self._names = map(str, itertools.count())
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete the prompts, and return their outputs in the same order.

        If any request is not valid, none is run. One that fails as it runs costs the others
        nothing: its finish reason is "error", and the log says why.
        """
        batch = _batch(prompts)
        if sampling_params is None:
            sampling_params = SamplingParams()
        params = _one_each(sampling_params, batch, "sampling_params")
        priorities = _one_each(0 if priority is None else priority, batch, "priority")
        jobs = list(map(self._dispatcher.gate.check, batch, params, priorities))
        if lora_request is not None:
            loras = _one_each(lora_request, batch, "lora_request")
            jobs = list(map(adapted, jobs, map(self._dispatcher.adapters.adapter_of, loras)))
        with self._lock:
            return self._run(jobs, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        several = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        prompts = [
            self._dispatcher.gate.chat_prompt(
                conversation,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            for conversation in (messages if several else [messages])
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """One vector for each prompt, in the same order."""
        reading = read_options(truncate_prompt_tokens, tokenization_kwargs)
        checks = self._checks("embed", prompts, pooling_params, reading)
        return self._pool(checks, lambda data: EmbeddingOutput(data.tolist()), use_tqdm)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each class, for each prompt."""
        reading = read_options(truncate_prompt_tokens, tokenization_kwargs)
        checks = self._checks("classify", prompts, pooling_params, reading)
        return self._pool(checks, lambda data: ClassificationOutput(data.tolist()), use_tqdm)

    def reward(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """A reward for each token of each prompt, or for each step under a process reward model."""
        reading = read_options(truncate_prompt_tokens, tokenization_kwargs)
        checks = self._checks("token_classify", prompts, pooling_params, reading)
        return self._pool(checks, _as_array, use_tqdm)

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: Task | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Any pooling task, by default the model's own, with each result as an array."""
        reading = read_options(truncate_prompt_tokens, tokenization_kwargs)
        checks = self._checks(pooling_task, prompts, pooling_params, reading)
        return self._pool(checks, _as_array, use_tqdm)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document of `data_2` fits the one query of `data_1`, or its own."""
        reading = read_options(truncate_prompt_tokens, tokenization_kwargs)
        pairs = pair_up(_texts(data_1), _texts(data_2), "data_2")
        check = self._dispatcher.pooling.check_pairs
        checks = [
            Check(len(part), partial(check, part, pooling_params, reading, first))
            for first, part in parts(pairs)
        ]
        return self._pool(checks, lambda data: ScoringOutput(data.item()), use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as transformers loads it. Importing that takes seconds."""
        from transformers import AutoTokenizer

        folder = self._dispatcher.gate.tokenizer_for("get_tokenizer").folder
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def close(self) -> None:
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, jobs: list[Job], use_tqdm: bool) -> list[RequestOutput]:
        generations = self._dispatcher.submit((next(self._names), job) for job in jobs)
        try:
            for generation in tqdm(generations, desc="Generating", disable=not use_tqdm):
                while not generation.finished:
                    self._dispatcher.pump()
        finally:
            self._dispatcher.abort(generations)  # after Ctrl-C, the engine is ready for more
        for generation in generations:
            if generation.error and self._dispatcher.engine.failure:
                raise EngineError(generation.error)
        return [_result(generation) for generation in generations]

    def _checks(
        self, task: Task | None, prompts: Any, params: Any, reading: Reading
    ) -> list[Check]:
        batch, check, checks = _batch(prompts), self._dispatcher.pooling.check, list[Check]()
        start = 0
        for shared, run in itertools.groupby(_one_each(params, batch, "pooling_params")):
            stop = start + len(list(run))
            checks += (
                Check(len(part), partial(check, task, part, shared, reading, start + first))
                for first, part in parts(batch[start:stop])
            )
            start = stop
        return checks

    def _pool(
        self, checks: list[Check], wrap: Callable[[Any], Output], use_tqdm: bool
    ) -> list[PoolingRequestOutput[Output]]:
        total, outputs = sum(check.inputs for check in checks), []
        with (
            self._lock,
            tqdm(desc="Pooling", total=total, disable=not use_tqdm) as progress,
            closing(pipeline(self._dispatcher, checks)) as finished,
        ):
            for results in finished:
                for data, tokens, cached, failure in results:
                    name = next(self._names)
                    if failure:
                        logger.error("Request %s failed. %s", name, failure)
                    outputs.append(PoolingRequestOutput(name, wrap(data), tokens, cached))
                progress.update(len(results))
        return outputs


def _as_array(data: Any) -> PoolingOutput:
    return PoolingOutput(data.copy())  # what came from the engine cannot be written to


def _result(generation: Generation) -> RequestOutput:
    output = generation.take()
    output.prompt_logprobs = output.prompt_logprobs and list(output.prompt_logprobs)
    if generation.error:
        logger.error("Request %s failed. %s", output.request_id, generation.error)
    return output


def _batch(prompts: Any) -> list[Any]:
    if (batch := _entries(prompts)) is None:
        return [prompts]
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def _texts(given: Any) -> list[Any]:
    return [given] if (entries := _entries(given)) is None else entries


def _entries(given: Any) -> list[Any] | None:
    """The entries of a list, an array or the like. None for a single thing."""
    given = given.tolist() if hasattr(given, "tolist") else given
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if several else None


def _one_each(given: Any, prompts: list[Any], name: str) -> list[Any]:
    if (entries := _entries(given)) is None:
        return [given] * len(prompts)
    if len(entries) != len(prompts):
        raise RequestError(f"{name} has {len(entries)} entries for {len(prompts)} prompts.", name)
    return entries
