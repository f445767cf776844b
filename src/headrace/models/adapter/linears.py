"""Sends a model's linear layers through our ops, joined where they share an input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from headrace.models.adapter.context import Target
from headrace.models.adapter.lora import AdaptableOps
from headrace.models.adapter.trace import Trace
from headrace.ops.contracts import Ops
from headrace.ops.matmul import LinearWeight


def is_plain(module: nn.Module, trace: Trace, dtype: torch.dtype) -> bool:
    """A linear layer that does nothing else, and whose weight nothing else reads."""
    exact = type(module) in (nn.Linear, Conv1D)
    return exact and module.weight.dtype == dtype and module not in trace.lenders


def _matrix(linear: nn.Module) -> Tensor:
    weight: Tensor = linear.get_parameter("weight").detach()
    return weight.T if isinstance(linear, Conv1D) else weight


def join(linears: Sequence[nn.Module]) -> tuple[Tensor, Tensor | None]:
    """One [outputs, inputs] matrix, and its bias, for layers that take the same input."""
    matrices = [_matrix(linear) for linear in linears]
    matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0].contiguous()
    biases = [getattr(linear, "bias", None) for linear in linears]
    if all(bias is None for bias in biases):
        return matrix, None
    pairs = zip(matrices, biases, strict=True)
    return matrix, torch.cat([m.new_zeros(len(m)) if b is None else b.detach() for m, b in pairs])


def adapt(packed: Any, linears: Sequence[nn.Module], ops: Ops, rows: Tensor | None = None) -> Any:
    """With LoRA, give a site to a weight that was packed from these layers, or their `rows`."""
    if not isinstance(ops, AdaptableOps):
        return packed
    return ops.adapt(packed, [(linear, _matrix(linear).shape) for linear in linears], rows)


def take(linears: Sequence[nn.Module], ops: Ops) -> LinearWeight:
    """Pack layers as one and empty them at once, so that the model is never held twice."""
    packed = adapt(ops.pack_linear(*join(linears)), linears, ops)
    for linear in linears:
        linear._parameters.clear()
    return packed


class Joint:
    """The product that sibling layers share: computed for the first to ask, kept until the last."""

    def __init__(self, linears: Sequence[nn.Module], ops: Ops) -> None:
        self._widths = [len(_matrix(linear)) for linear in linears]
        self._ops, self._weight = ops, take(linears, ops)
        self._input: Tensor | None = None
        self._parts: Sequence[Tensor] = ()

    def part(self, x: Tensor, index: int) -> Tensor:
        if self._input is None or self._input is not x:
            y = self._ops.linear(x.reshape(-1, x.shape[-1]).contiguous(), self._weight)
            y = y.view(*x.shape[:-1], y.shape[-1])
            if len(self._widths) == 1:
                return y
            self._input, self._parts = x, y.split(self._widths, dim=-1)
        part = self._parts[index]
        if index == len(self._widths) - 1:
            self._input, self._parts = None, ()
        return part


class Linear(nn.Module):
    def __init__(self, joint: Joint, index: int, target: Target) -> None:
        super().__init__()
        self._joint, self._index = joint, index
        self.weight = no_weight(target)

    def forward(self, x: Tensor) -> Tensor:
        return self._joint.part(x, self._index)


def no_weight(target: Target) -> Tensor:
    """Models ask a weight for its type and device. Any other use of this one fails aloud."""
    return torch.empty(0, dtype=target.dtype, device=target.device)


def pack_linears(model: nn.Module, trace: Trace, target: Target) -> dict[nn.Module, nn.Module]:
    """Replacements for every plain linear layer that is still in the model."""
    groups: dict[tuple[int, int], list[nn.Module]] = {}
    left = {module: None for module in model.modules() if is_plain(module, trace, target.dtype)}
    for call in trace.only_calls():
        for child in call.children:
            if child.module in left and len(trace.calls[child.module]) == 1:
                groups.setdefault((id(call), id(child.input)), []).append(child.module)
                del left[child.module]
    replacements: dict[nn.Module, nn.Module] = {}
    for group in [*groups.values(), *([module] for module in left)]:
        joint = Joint(group, target.ops)
        replacements |= {old: Linear(joint, index, target) for index, old in enumerate(group)}
    return replacements
