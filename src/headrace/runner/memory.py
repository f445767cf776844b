"""The memory plan: how many KV pages there are, and the longest request that they can hold."""

import bisect
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.state import state_bytes
from headrace.models.base import Model
from headrace.models.loader import LoadedModel
from headrace.models.sizing import cache_dtype, describe_bytes
from headrace.platforms.base import Platform
from headrace.protocol.cache import Capacity, Group, RequestState
from headrace.protocol.grammar import mask_bytes
from headrace.protocol.pooling import Pooling
from headrace.protocol.request import Request, Sampling
from headrace.protocol.step import Admission, Scoring, StepPlan
from headrace.runner.layout import Layout
from headrace.runner.sampler import Masks

logger = logging.getLogger(__name__)

STATE_SHARE = 0.25  # of free memory: the most that slots' fixed state may take
SAVED_SHARE = 0.08  # and the most for states that are saved for the prefix cache
SAVED_PER_SLOT = 2  # at the end of its prompt, and in its answer
ENCODER_STEPS = 4  # encoders are small: a usual step would be over before the next was launched
STATEFUL_SLOTS = 32  # with a `RequestState`, unless a device steps all its rows at once


class Limits(NamedTuple):
    slots: int
    tokens: int  # in one step
    saved_states: int


def choose_limits(config: EngineConfig, platform: Platform, model: LoadedModel) -> Limits:
    tokens = config.max_num_batched_tokens or platform.default_max_num_batched_tokens
    if model.module.whole_prompts and platform.runs_ahead and not config.max_num_batched_tokens:
        tokens *= ENCODER_STEPS
    if model.module.whole_prompts and tokens < model.max_length:
        if config.max_num_batched_tokens:
            raise StartupError(
                f"This model reads an input in one step, so max_num_batched_tokens={tokens} is too "
                f"few for max_model_len={model.max_length}. Raise the one, or lower the other."
            )
        tokens = model.max_length
    slots, saved = _count_slots(config, platform, model.module, tokens), 0
    savable = config.enable_prefix_caching and model.module.request_state is None
    if savable and (size := state_bytes(model.module.stateful_layers())):
        saved = min(int(platform.free_memory() * SAVED_SHARE) // size, SAVED_PER_SLOT * slots + 8)
    mesh = platform.mesh  # a stage with no recurrent layers has no say in the saved states
    saved = min(filter(None, mesh.exchange(saved, int)), default=0)
    return Limits(mesh.least(slots), mesh.least(tokens), saved)


def _count_slots(config: EngineConfig, platform: Platform, model: Model, tokens: int) -> int:
    """How many requests may run at once."""
    slots = min(config.max_num_seqs or platform.default_max_num_seqs, tokens)
    if slots < (config.max_num_seqs or 0):
        raise StartupError(
            f"max_num_seqs={config.max_num_seqs} needs a token a step for each request. "
            f"Lower it, or raise max_num_batched_tokens from {tokens}."
        )
    size = state_bytes(model.stateful_layers())
    if model.request_state is not None:
        size += model.request_state.fixed_bytes
        if not (model.recordable and platform.runs_ahead):
            slots = config.max_num_seqs or min(slots, STATEFUL_SLOTS)
    if not size:
        return slots
    fitting = int(platform.free_memory() * STATE_SHARE) // size
    if config.max_num_seqs is None:
        return max(1, min(slots, fitting))
    if slots > max(1, fitting):
        raise StartupError(
            f"Each running request keeps {describe_bytes(size)} of state, and there "
            f"is no room for {slots}. Lower max_num_seqs to {max(1, fitting)}, or leave it out."
        )
    return slots


def worst_step(config: EngineConfig, model: LoadedModel, rows: int, tokens: int) -> StepPlan:
    """A full batch in which every row asks for everything. It reads and writes page 0 alone."""
    sampling = Sampling(temperature=1, top_k=1, repetition_penalty=2, logit_bias={0: 1.0})
    alternatives = min(config.max_logprobs, model.module.vocab_size)
    share, extra = divmod(tokens, rows)
    plan = StepPlan(slots=list(range(rows)), starts=[0] * rows)
    beside = model.module.largest_media()
    for row in range(rows):
        count = min(share + (row < extra), model.max_length - 1)
        request = Request(
            row, [0] * count, 1, sampling, logprobs=alternatives, prompt_logprobs=alternatives
        )
        if model.module.pools:
            request = Request(row, [0] * count, 1, pooling=Pooling(every_token=True))
        if beside and not beside.stop and (not row or (row + 1) * beside.cost <= tokens):
            request = replace(request, media=(beside,))
        plan.counts.append(count)
        plan.admissions.append(Admission(row, request, [], 0))
        if count > 1:
            plan.scorings.append(Scoring(row, 1, count - 1))
    return plan


def worst_masks(rows: int, vocab_size: int) -> Masks:
    """A mask of its own for every row."""
    masks = np.full((1 + rows, mask_bytes(vocab_size)), 0xFF, np.uint8)
    return Masks(masks, np.arange(1, 1 + rows, dtype=np.int32), set())


def plan_capacity(
    config: EngineConfig,
    platform: Platform,
    model: LoadedModel,
    layout: Layout,
    limits: Limits,
    rehearse: Callable[[], None],
) -> Capacity:
    page_size, module = platform.page_size, model.module
    state = module.request_state or RequestState(0)
    # State that grows is charged to the pages, so those of such a model are all kept.
    groups = layout.groups if not state.bytes_per_token else (Group(),) * len(layout.groups)
    groups = platform.mesh.alike(groups, tuple[Group, ...], otherwise=(Group(),))
    per_token = layout.elements_per_token * cache_dtype(config, model.dtype).itemsize
    page_bytes = max(1, page_size * (per_token + math.ceil(state.bytes_per_token / len(groups))))

    def pages_for(length: int) -> int:
        return sum(group.most_pages(length, limits.tokens, page_size) for group in groups)

    pages_per_request = pages_for(model.max_length)
    budget = platform.cache_memory(rehearse, pages_per_request * page_bytes)
    fixed = limits.slots * state.fixed_bytes
    budget = min(budget, platform.free_memory() - fixed) if fixed else budget
    remedy = platform.memory_remedy
    if config.kv_cache_memory_bytes is not None:
        budget, free = config.kv_cache_memory_bytes, platform.free_memory() - fixed
        remedy = "raise kv_cache_memory_bytes"
        if budget > free:
            raise StartupError(
                f"kv_cache_memory_bytes asks for {describe_bytes(budget)}, and "
                f"{describe_bytes(free)} is free. Lower it, or leave it out."
            )

    # Pages beyond what every slot could hold at once still serve the prefix cache, up to a point.
    addressable = 2**31 // (page_size * max(layout.strides)) - 1
    pages = min(budget // page_bytes, 4 * limits.slots * pages_per_request, addressable)
    pages = platform.mesh.least(pages)
    longest = bisect.bisect_right(range(1, model.max_length + 1), pages, key=pages_for)
    if longest < 1:
        raise StartupError(
            f"No memory is left for the KV cache. Lower max_num_batched_tokens or max_num_seqs, "
            f"use a smaller model, or {remedy}."
        )
    if config.max_model_len is None:
        cause = "the model's own" if longest == model.max_length else "the longest that fits"
        logger.info("max_model_len is %d, %s", longest, cause)
    elif longest < config.max_model_len:
        raise StartupError(
            f"max_model_len={config.max_model_len} needs "
            f"{describe_bytes(pages_per_request * page_bytes)} of KV cache, and "
            f"{describe_bytes(budget)} is available. Lower it to {longest}, or {remedy}."
        )
    if page_bytes > 1:
        tokens = pages * page_size // len(groups)
        more = ", and more of long requests" if any(group.window for group in groups) else ""
        logger.info("KV cache: %s, %d tokens%s", describe_bytes(pages * page_bytes), tokens, more)
    stateless = module.request_state is None and not module.stateful_layers()
    return Capacity(
        pages, page_size, longest, limits.slots, limits.tokens,
        resumes_at_pages=stateless or limits.saved_states > 0,
        groups=() if module.whole_prompts and not module.attention_layers() else groups,
        saved_states=limits.saved_states,
        whole_prompts=module.whole_prompts,
        stages=platform.mesh.stage.count,
    )  # fmt: skip
