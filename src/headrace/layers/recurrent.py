"""Mixers that carry a state of fixed size in place of keys and values.

Each maps [tokens, hidden] to the same, and is whole on every rank. `inward` is all the projections
of its input, joined into one matrix in the order that the class gives.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.layers.state import StatefulLayer, StateShape
from headrace.ops.batch import Batch
from headrace.ops.contracts import Ops
from headrace.ops.matmul import LinearWeight
from headrace.ops.recurrent import Decay


class Frame(NamedTuple):
    """What every mixer has: a projection in, a causal convolution, and a projection out."""

    inward: LinearWeight
    taps: Tensor  # [width, channels]
    conv_bias: Tensor | None
    outward: LinearWeight


class Heads(NamedTuple):
    number: int
    value_dim: int
    key_dim: int
    groups: int  # of heads that share a query and a key


class GatedNorm(NamedTuple):
    """The arguments of `gated_rms_norm`."""

    weight: Tensor
    eps: float
    group: int
    gate_first: bool


class Trial(NamedTuple):
    """Set on a mixer while it runs tokens that may be taken back."""

    entries: Tensor  # [rows and more] where in `state` each row is, in place of its slot
    inputs: Tensor  # [tokens and more, projected_width] keeps what `mix` was given


class Mixer(StatefulLayer):
    """Its first state is the convolution's. A scan's is float32, as it sums a whole request."""

    projected_width: int
    trial: Trial | None = None

    def __init__(self, ops: Ops, frame: Frame, *scanned: int) -> None:
        super().__init__()
        self.ops, self.frame = ops, frame
        width, self.channels = frame.taps.shape
        window = StateShape((width - 1, self.channels), frame.taps.dtype)
        self.shapes = (window, StateShape(scanned, torch.float32)) if scanned else (window,)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self.ops.linear(x, self.frame.inward)
        if self.trial:
            self.trial.inputs[: len(projected)] = projected
            batch = replace(batch, slots=self.trial.entries[: batch.shape.rows])
        return self.ops.linear(self.mix(projected, batch), self.frame.outward)

    def mix(self, projected: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def convolve(self, x: Tensor, batch: Batch, silu: bool = True) -> Tensor:
        frame = self.frame
        return self.ops.causal_conv(x, frame.taps, frame.conv_bias, silu, self.state[0], batch)


class ShortConv(Mixer):
    """LFM2's. `inward` gives a gate for the convolution's input, one for its output, and values."""

    def __init__(self, ops: Ops, frame: Frame) -> None:
        super().__init__(ops, frame)
        self.projected_width = 3 * self.channels

    def mix(self, projected: Tensor, batch: Batch) -> Tensor:
        before, after, value = projected.chunk(3, dim=1)
        return self.convolve(before * value, batch, silu=False) * after


class Selection(NamedTuple):
    """How Mamba-1 gets its steps, keys and queries from the convolved values."""

    narrow: LinearWeight  # to low-rank steps, keys and queries
    rank: int
    norms: tuple[
        tuple[Tensor, float], ...
    ]  # a weight and an epsilon for each of the three, or none
    widen: LinearWeight  # from low-rank steps to one a channel


class Mamba(Mixer):
    """`inward` gives values and gates."""

    def __init__(
        self, ops: Ops, frame: Frame, selection: Selection, decay: Decay, skip: Tensor
    ) -> None:
        super().__init__(ops, frame, *decay.rates.shape)
        self.selection, self.decay, self.skip = selection, decay, skip
        self.projected_width = 2 * self.channels

    def mix(self, projected: Tensor, batch: Batch) -> Tensor:
        ops, (narrow, rank, norms, widen) = self.ops, self.selection
        value, gate = projected.chunk(2, dim=1)
        value, size = self.convolve(value, batch), self.decay.rates.shape[1]
        parts = list(ops.linear(value, narrow).split([rank, size, size], dim=1))
        for index, norm in enumerate(norms):
            parts[index] = ops.rms_norm(parts[index].contiguous(), *norm)
        steps, key, query = ops.linear(parts[0].contiguous(), widen), parts[1], parts[2]
        return ops.selective_scan(
            query, key, value, steps, gate, self.decay, self.skip, self.state[1], batch
        )


class Mamba2(Mixer):
    """`inward` gives gates, values, keys, queries and steps."""

    def __init__(
        self,
        ops: Ops,
        frame: Frame,
        heads: Heads,
        decay: Decay,
        skip: Tensor,
        norm: GatedNorm | None,
    ) -> None:
        super().__init__(ops, frame, *heads[:3])
        self.heads, self.decay, self.skip, self.norm = heads, decay, skip, norm
        self.projected_width = self.channels + heads.number * (heads.value_dim + 1)

    def mix(self, projected: Tensor, batch: Batch) -> Tensor:
        count, value_dim, key_dim, groups = self.heads
        values, keys = count * value_dim, groups * key_dim
        gate, x, steps = projected.split([values, self.channels, count], dim=1)
        value, key, query = self.convolve(x, batch).split([values, keys, keys], dim=1)
        y = self.ops.state_space_scan(
            query, key, value, steps, self.decay, self.skip, self.state[1], batch
        )
        if self.norm is None:
            return y * F.silu(gate)
        return self.ops.gated_rms_norm(y, gate, *self.norm)


class GatedDeltaNet(Mixer):
    """`inward` gives queries, keys, values, gates, strengths and steps."""

    def __init__(
        self, ops: Ops, frame: Frame, heads: Heads, decay: Decay, strongest: float, norm: GatedNorm
    ) -> None:
        super().__init__(ops, frame, *heads[:3])
        self.heads, self.decay, self.strongest, self.norm = heads, decay, strongest, norm
        self.projected_width = self.channels + heads.number * (heads.value_dim + 2)

    def mix(self, projected: Tensor, batch: Batch) -> Tensor:
        count, value_dim, key_dim, groups = self.heads
        values, keys = count * value_dim, groups * key_dim
        x, gate, strengths, steps = projected.split([self.channels, values, count, count], dim=1)
        query, key, value = self.convolve(x, batch).split([keys, keys, values], dim=1)
        y = self.ops.gated_delta_rule(
            query, key, value, steps, strengths, self.decay, self.strongest, self.state[1], batch
        )
        return self.ops.gated_rms_norm(y, gate, *self.norm)
