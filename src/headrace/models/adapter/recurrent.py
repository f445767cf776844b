"""Puts our recurrent layers in place of a definition's mixers.

The names of a mixer's weights, which checkpoints fix, say which of our layers it might be. That
one is built from them, and is taken only if the two agree in float32.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from headrace.layers.recurrent import (
    Frame,
    GatedDeltaNet,
    GatedNorm,
    Heads,
    Mamba,
    Mamba2,
    Mixer,
    Selection,
    ShortConv,
)
from headrace.models.adapter.context import Step, Target
from headrace.models.adapter.linears import adapt, join
from headrace.models.adapter.lora import AdaptableOps
from headrace.models.adapter.trace import Call, Trace
from headrace.ops.batch import Batch, BatchShape
from headrace.ops.contracts import Ops
from headrace.ops.matmul import LinearWeight
from headrace.ops.recurrent import Decay

TOLERANCE = 1e-3  # of a token's largest output. Running sums of decays round more than products do
Projection = tuple[Tensor, Tensor | None]  # a matrix and its bias


class Recurrent(nn.Module):
    """Our layer as the definition calls it.

    Until it is `connected` it hands its input on, so that the rest can be probed alone.
    """

    def __init__(self, step: Step, layer: Mixer) -> None:
        super().__init__()
        self.step, self.layer, self.connected = step, layer, False

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.rows(hidden_states[0].contiguous())[None]

    def rows(self, x: Tensor) -> Tensor:
        return self.layer(x, self.step.batch) if self.connected else x.clone()


def recurrent_layers(
    survey: Trace, stateful: Iterable[nn.Module], step: Step, target: Target
) -> dict[nn.Module, Recurrent]:
    """Replacements for those of `stateful` that we have a layer for, which are emptied."""
    found = {}
    for module in stateful:
        call, *others = survey.calls[module]
        if others or not isinstance(call.output, Tensor) or call.input.dtype != target.dtype:
            continue
        if match := _find_match(call):
            read, index = match
            if isinstance(target.ops, AdaptableOps):
                target.ops.admit(module.modules())
            layer = next(islice(read(_Weights(module, target.ops, target.dtype)), index, None))
            found[module] = Recurrent(step, layer)
            for part in module.modules():
                part._parameters.clear()
    return found


class _Weights:
    """A mixer's weights, read for some ops and in some type."""

    def __init__(self, module: Any, ops: Ops, dtype: torch.dtype) -> None:
        self.module, self.ops, self.dtype = module, ops, dtype
        # For LoRA: the layers that a matrix was joined from, and its rows' order if that changed.
        self.sources: dict[Tensor, tuple[list[nn.Module], Tensor | None]] = {}

    def cast(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self.dtype).contiguous()

    def joined(self, *names: str) -> Projection:
        matrix, bias = join(linears := [self.module.get_submodule(name) for name in names])
        self.sources[matrix] = linears, None
        return matrix, bias

    def pack(self, matrix: Tensor, bias: Tensor | None) -> LinearWeight:
        packed = self.ops.pack_linear(self.cast(matrix), None if bias is None else self.cast(bias))
        linears, rows = self.sources.pop(matrix, ([], None))
        return adapt(packed, linears, self.ops, rows) if linears else packed

    def frame(self, inward: Projection, conv: Any, outward: str) -> Frame:
        if conv.weight.shape[2] < 2:
            raise ValueError("such a convolution has no state")
        bias = None if conv.bias is None else self.cast(conv.bias)
        taps = self.cast(conv.weight.squeeze(1).T)
        return Frame(self.pack(*inward), taps, bias, self.pack(*self.joined(outward)))

    def decay(self, bias: Tensor) -> Decay:
        limits = map(float, getattr(self.module, "time_step_limit", (0, math.inf)))
        return Decay(-_floats(self.module.A_log).exp(), _floats(bias), *limits)

    def norm(self, norm: nn.Module, size: int) -> tuple[Tensor, float]:
        """Its weight, or ones if it has none, and its epsilon."""
        (eps,) = (value for value in vars(norm).values() if isinstance(value, float))
        ones = torch.ones(size, device=self.module.A_log.device)
        return self.cast(next(norm.parameters(), ones)), eps

    def heads(self, outward: str, groups: int) -> Heads:
        count, values = len(self.module.A_log), self.module.get_submodule(outward).in_features
        keys = (len(self.module.conv1d.weight) - values) // 2
        return Heads(count, values // count, keys // groups, groups)


def _floats(weight: Tensor) -> Tensor:
    return weight.detach().float().contiguous()


def _short_conv(weights: _Weights) -> Iterator[Mixer]:
    frame = weights.frame(weights.joined("in_proj"), weights.module.conv, "out_proj")
    yield ShortConv(weights.ops, frame)


def _mamba(weights: _Weights) -> Iterator[Mixer]:
    module = weights.module
    rank, size = module.dt_proj.in_features, module.A_log.shape[1]
    sizes = {"dt_layernorm": rank, "b_layernorm": size, "c_layernorm": size}
    norms = [weights.norm(getattr(module, n), s) for n, s in sizes.items() if hasattr(module, n)]
    narrow, widen = (
        weights.pack(*weights.joined("x_proj")),
        weights.pack(module.dt_proj.weight, None),
    )
    yield Mamba(
        weights.ops,
        weights.frame(weights.joined("in_proj"), module.conv1d, "out_proj"),
        Selection(narrow, rank, tuple(norms), widen),
        weights.decay(module.dt_proj.bias),
        _floats(module.D),
    )


def _mamba2(weights: _Weights) -> Iterator[Mixer]:
    """Families differ on where the gate goes, and releases on whether the norm has groups."""
    module = weights.module
    heads, (matrix, bias) = weights.heads("out_proj", module.n_groups), weights.joined("in_proj")
    if hasattr(module, "mup_vector"):  # Falcon-H1 scales this projection's input and its outputs
        scales = _floats(module.mup_vector).flatten()
        matrix = matrix * (scales[:, None] * module.ssm_in_multiplier)
        bias = None if bias is None else bias * scales
    frame = weights.frame((matrix, bias), module.conv1d, "out_proj")
    norms: list[GatedNorm | None] = [None]
    if not isinstance(getattr(module, "norm", None), nn.Identity | None):
        values = heads.number * heads.value_dim
        norms = [
            GatedNorm(*weights.norm(module.norm, values), group, gate_first)
            for gate_first in (True, False)
            for group in (values // heads.groups, values)
        ]
    for norm in norms:
        yield Mamba2(
            weights.ops, frame, heads, weights.decay(module.dt_bias), _floats(module.D), norm
        )


def _delta_net(weights: _Weights) -> Iterator[Mixer]:
    module = weights.module
    outward, norm = ("o_proj", "o_norm") if hasattr(module, "o_proj") else ("out_proj", "norm")
    heads = weights.heads(outward, module.num_k_heads)
    if hasattr(module, "in_proj_qkvz"):
        inward = _ungroup(weights, weights.joined("in_proj_qkvz", "in_proj_ba"), heads)
    elif hasattr(module, "in_proj_qkv"):
        inward = weights.joined("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    else:
        inward = weights.joined("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj")
    frame, decay = weights.frame(inward, module.conv1d, outward), weights.decay(module.dt_bias)
    scale, eps = weights.norm(getattr(module, norm), heads.value_dim)
    gated = GatedNorm(scale.repeat(heads.number), eps, heads.value_dim, gate_first=False)
    strongest = 2.0 if getattr(module, "allow_neg_eigval", False) else 1.0
    yield GatedDeltaNet(weights.ops, frame, heads, decay, strongest, gated)


def _ungroup(weights: _Weights, inward: Projection, heads: Heads) -> Projection:
    """Qwen3-Next's outputs come one group of heads after another. Put each kind together."""
    (matrix, bias), share = inward, heads.number // heads.groups
    rows = torch.arange(len(matrix), device=matrix.device)
    wide, narrow = (part.view(heads.groups, -1) for part in rows.tensor_split([-2 * heads.number]))
    widths = [heads.key_dim] * 2 + [share * heads.value_dim] * 2
    order = torch.cat([kind.flatten() for kind in (*wide.split(widths, 1), *narrow.chunk(2, 1))])
    weights.sources[ordered := matrix[order]] = weights.sources.pop(matrix)[0], order
    return ordered, None if bias is None else bias[order]


Read = Callable[[_Weights], Iterator[Mixer]]
"""Yields the layers that a mixer might be. Raises if its weights are not of that kind."""

READERS: tuple[Read, ...] = (_delta_net, _mamba, _mamba2, _short_conv)


def _find_match(call: Call) -> tuple[Read, int] | None:
    """The reader, and which of its layers, that computes what the call's module does."""
    tokens = call.input.shape[1]
    # The input that it really got, from faint to strong, so that an epsilon or a clamp shows.
    x = call.input.float() * torch.logspace(-2, 0.5, tokens, device=call.input.device)[:, None]
    theirs = None
    for read in READERS:
        try:
            for index, layer in enumerate(read(_Weights(call.module, Ops(), torch.float32))):
                if theirs is None:
                    wide = {name: p.float() for name, p in call.module.named_parameters()}
                    theirs = call.replay(x.clone(), wide)[0]
                error = (_run_alone(layer, x[0]) - theirs).abs().amax(-1)
                if (error <= TOLERANCE * theirs.abs().amax(-1)).all():
                    return read, index
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as problem:
            if isinstance(problem, torch.OutOfMemoryError):
                raise
    return None


def _run_alone(layer: Mixer, x: Tensor) -> Tensor:
    """As the whole of one request."""
    layer.state = tuple(x.new_empty(1, *shape, dtype=dtype) for shape, dtype in layer.shapes)
    order = torch.arange(len(x), dtype=torch.int32, device=x.device)
    bounds = order.new_tensor([0, len(x)])
    batch = Batch(
        shape=BatchShape(len(x), 1, 1),
        token_ids=order,
        positions=order,
        cache_indices=order,
        slots=bounds[:1],
        query_starts=bounds,
        context_lens=bounds[1:],
        last_tokens=order[-1:],
        page_table=bounds[None, :1],
        page_size=len(x),
    )
    return layer(x, batch)
