"""Linear layers."""

import math

from torch import Tensor

from headrace.ops.experts import SILU
from headrace.ops.matmul import LinearWeight
from headrace.platforms.cpu.native.arena import Arena
from headrace.platforms.cpu.native.library import PARALLEL_ELEMENTS, kernels

_arena = Arena()


def pack_linear(matrix: Tensor, bias: Tensor | None) -> LinearWeight:
    library, matrix = kernels(matrix.dtype), matrix.contiguous()
    outputs, inputs = matrix.shape
    packed = _arena.zeros(library.packed_bytes(outputs, inputs) // matrix.itemsize, matrix.dtype)
    library.pack_linear(True, packed.data_ptr(), matrix.data_ptr(), outputs, inputs)
    # The view carries the shape. Its storage, which is padded to whole panels, is for C to read.
    shaped = packed[: outputs * inputs].view(outputs, inputs)
    return LinearWeight(shaped, None if bias is None else bias.to(matrix.dtype).contiguous())


def describe(weight: LinearWeight) -> tuple[int, ...]:
    """The kernel's arguments from `outputs` on."""
    matrix, bias = weight
    return *matrix.shape, matrix.data_ptr(), 0 if bias is None else bias.data_ptr()


def linear(x: Tensor, weight: LinearWeight, gated: bool = False) -> Tensor:
    x, arguments = x.contiguous(), describe(weight)
    rows, inputs = x.shape
    assert inputs == arguments[1] and x.dtype is weight.matrix.dtype
    y = x.new_empty(rows, arguments[0] // (1 + gated))
    kernels(x.dtype).linear(True, y.data_ptr(), x.data_ptr(), rows, gated, *arguments)
    return y


def gated_linear(x: Tensor, weight: LinearWeight) -> Tensor:
    assert weight.matrix.shape[0] % 2 == 0
    return linear(x, weight, gated=True)


def silu_and_mul(x: Tensor) -> Tensor:
    x, inner = x.contiguous(), x.shape[-1] // 2
    y = x.new_empty(*x.shape[:-1], inner)
    kernels(x.dtype).apply_gating(
        x.numel() >= PARALLEL_ELEMENTS, y.data_ptr(), x.data_ptr(), x.shape[:-1].numel(), inner,
        SILU.slope, SILU.cubic, SILU.shift, math.inf,
    )  # fmt: skip
    return y
