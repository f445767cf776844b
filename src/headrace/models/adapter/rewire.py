"""The order in which a definition is rewired. The definition is used up in the process."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from headrace.models.adapter import attention, positions
from headrace.models.adapter.context import Step, Target, UnfitError
from headrace.models.adapter.experts import fuse_experts, never_waiting, stacked_experts
from headrace.models.adapter.fused import Block
from headrace.models.adapter.head import Finish, Head, Tap
from headrace.models.adapter.linears import pack_linears
from headrace.models.adapter.lora import AdaptableOps
from headrace.models.adapter.model import Packed, PerRequest, Rewired
from headrace.models.adapter.recognize import Recognizer, agree
from headrace.models.adapter.recurrent import recurrent_layers
from headrace.models.adapter.sparse import sparse_layers
from headrace.models.adapter.state import (
    PIECE,
    PerRequestLayer,
    States,
    bytes_held,
    cache_parameter,
    stateful_modules,
)
from headrace.models.adapter.trace import Trace, swap
from headrace.models.adapter.trial import LENGTHS, Trial, probe_tokens
from headrace.models.adapter.waits import first_wait
from headrace.protocol.cache import RequestState

PROBE_TOKENS = 13  # a size that no other dimension is likely to have
GROWTH_TOKENS = 128  # enough for a compressed cache to grow
SCORE_BYTES = 12  # for each score of plain attention: itself, its softmax and a rounded copy

ChooseLength = Callable[[int | None, int], int]
"""From the rows of a position table, if there is one, and the KV elements of a token."""


class Route(NamedTuple):
    packed: bool
    stepwise: bool = False  # see `States`


def rewire(definition: Any, route: Route, target: Target, choose_length: ChooseLength) -> Rewired:
    build = _packed if route.packed else _per_request
    model = build(definition, route.stepwise, target, choose_length)
    model.recordable = model.obstacle is None
    if model.states is not None:
        model.request_state = _measure_state(model, target)
    return model


def _packed(definition: Any, stepwise: bool, target: Target, choose_length: ChooseLength) -> Packed:
    step, fresh = Step(), partial(DynamicCache, config=definition.config)
    sparse = sparse_layers(definition, step)
    with attention.listening(definition, attention.SURVEYING) as sites:
        survey, finish = _survey(definition, target)
        uses = attention.plan_uses(sites, target, step)
        stateful = stateful_modules(survey, uses, fresh)
    if not uses and not stateful and not sparse:
        raise UnfitError("it does not use transformers' attention interface")
    mixers = recurrent_layers(survey, stateful, step, target)
    stateful = [module for module in stateful if module not in mixers]
    model = Packed(definition, step, States(fresh, stepwise) if stateful else None)
    model.uses = [use for each in uses.values() for use in each]
    layers = [use.layer for use in model.uses if use.stores]
    learned = positions.learned_positions(survey, PROBE_TOKENS, step)
    model.max_length = choose_length(
        min((len(lookup.table) for lookup in learned.values()), default=None),
        sum(layer.spec.cache.elements_per_token for layer in layers + model.attention_layers()),
    )
    rotary = positions.rotary_tables(survey, PROBE_TOKENS, max(model.max_length, *LENGTHS))
    swap(definition, {**learned, **rotary, **mixers})
    if model.states is not None:
        swap(definition, {module: PerRequestLayer(module, model.states) for module in stateful})
    _split_head_and_experts(model, finish, target)

    with attention.listening(definition):
        wait = "runs some layers one request at a time" if stateful else _find_wait(model, target)
        model.obstacle, trace = wait, _trace_steps(model, target)
        positions.offer_offsets(trace, uses, step)
    if isinstance(target.ops, AdaptableOps) and not stateful:
        target.ops.notice(trace, PROBE_TOKENS)
    fuse_experts(trace, target)
    recognizer = Recognizer(trace, step, target)
    recognizer.norms()
    recognizer.mlps()
    recognizer.attention(uses)
    blocks = recognizer.blocks()
    swap(definition, recognizer.found)
    swap(definition, pack_linears(definition, trace, target))
    attention.connect(uses)
    for mixer in mixers.values():
        mixer.connected = True
    model.caches.extend(layers)
    if blocks:
        _tighten(model, blocks, list(rotary.values()), target)
    return model


def _per_request(
    definition: Any, stepwise: bool, target: Target, choose_length: ChooseLength
) -> PerRequest:
    if cache_parameter(definition) is None:
        raise UnfitError("it keeps no cache")
    model = PerRequest(definition, Step(), stepwise)
    model.max_length, model.obstacle = choose_length(None, 0), "runs one request at a time"
    _split_head_and_experts(model, _survey(definition, target)[1], target)
    trace = _trace_steps(model, target)
    fuse_experts(trace, target)
    recognizer = Recognizer(trace, model.step, target)
    recognizer.norms()
    recognizer.mlps()
    swap(definition, recognizer.found)
    swap(definition, pack_linears(definition, trace, target))
    return model


def _survey(definition: Any, target: Target) -> tuple[Trace, Finish]:
    """Watch the definition run one request as it is used to, counting positions by itself."""
    ids = probe_tokens(definition, PROBE_TOKENS)[:1].to(target.device)
    with Trace(definition).watch() as trace, Finish(definition).watch() as finish:
        output = definition(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    if output.logits is not finish.logits:
        raise UnfitError("its logits depend on more than its last projection")
    return trace, finish


def _split_head_and_experts(model: Rewired, finish: Finish, target: Target) -> None:
    assert finish.logits is not None
    outputs, model.hidden_size = finish.projection.out_features, finish.projection.weight.shape[1]
    model.vocab_size, model.head = finish.logits.shape[-1], Head(finish, target)
    swap(model.definition, {finish.projection: Tap(model.step, outputs, target)})
    static = (target.records_graphs or target.deterministic) and model.states is None
    swap(model.definition, stacked_experts(model.definition, static))


def _trial(model: Rewired, target: Target, length: int = PROBE_TOKENS + 1) -> Trial:
    return Trial(model, probe_tokens(model.definition, length), target)


def _trace_steps(model: Rewired, target: Target) -> Trace:
    """Trace a prompt. Whose weights are read from outside is also taken from a decoding step."""
    trial = _trial(model, target)
    prompt, decoding = trial.next_batch({0: PROBE_TOKENS}), trial.next_batch({0: 1})
    if isinstance(model, Packed):
        # All over the context, since some models change their ways only far into it.
        spread = torch.linspace(0, model.max_length - 1, PROBE_TOKENS)
        prompt = replace(prompt, positions=spread.to(prompt.positions))
    with Trace(model.definition).watch() as trace:
        model(prompt, None)
    if model.states is not None:
        with Trace(model.definition).watch() as later:
            model(decoding, None)
        trace.lenders |= later.lenders
    model.step.batch = prompt  # the traced calls are replayed, and some of them read it
    return trace


def _find_wait(model: Rewired, target: Target) -> str | None:
    """Probed before our ops go in, since those of a platform without graphs may wait."""
    trial = _trial(model, target)
    batches = trial.next_batch({0: PROBE_TOKENS}), trial.next_batch({0: 1})
    with never_waiting(model):
        return first_wait(lambda: [model(batch, None) for batch in batches], target.device)


def _tighten(
    model: Packed,
    blocks: dict[nn.Module, nn.Module],
    rotary: list[positions.RotaryTables],
    target: Target,
) -> None:
    """Changes that reach across modules. Each stays only if the whole model's output does."""

    def output() -> Tensor:
        batch = _trial(model, target).next_batch({0: PROBE_TOKENS, 1: 2})
        return model(batch, batch.last_tokens).float()

    def unchanged() -> bool:
        try:
            return agree(output(), before, max(1e-4, 8 * torch.finfo(target.dtype).eps))
        except (RuntimeError, TypeError, ValueError, AttributeError):
            return False

    before = output()
    swap(model.definition, blocks)
    if not unchanged():
        swap(model.definition, {new: old for old, new in blocks.items()})
        return
    stack = [block for block in blocks.values() if isinstance(block, Block)]
    depth = len(model.uses) + len(model.stateful_layers())
    if len(stack) == depth and model.states is None:
        stack[-1].trims = True
        stack[-1].trims = unchanged()
    for lookup in rotary:
        tables = lookup.exchange({})
        if not unchanged():
            lookup.exchange(tables)


def _measure_state(model: Rewired, target: Target) -> RequestState:
    """A bound on what a request holds: its size at some length, and how fast it grew to that."""
    assert model.states is not None
    longer = max(2, min(GROWTH_TOKENS, model.max_length))
    model(_trial(model, target, longer).next_batch({0: 1, 1: longer}), None)
    small, large = (bytes_held(model.states.by_slot.pop(slot)) for slot in (0, 1))
    growth = max(0, -(-(large - small) // (longer - 1)))
    if isinstance(model, PerRequest) and growth:
        heads = getattr(model.definition.config.get_text_config(), "num_attention_heads", 1)
        growth += heads * PIECE * SCORE_BYTES
    return RequestState(large, growth)
