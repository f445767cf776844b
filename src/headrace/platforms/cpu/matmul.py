"""Linear layers on weights that oneDNN has laid out in advance."""

import platform

import torch
from torch import Tensor

from headrace.ops import matmul
from headrace.ops.matmul import LinearWeight

TYPICAL_ROWS = 64  # a hint for the layout, which then serves any number of rows


def _packable(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return True


def has_instructions(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies in this 16-bit type directly, and not by way of float32."""
    if dtype.itemsize != 2 or not _packable(dtype):
        return False
    # oneDNN also takes bfloat16 on x86 chips where it has to emulate it.
    emulates = dtype == torch.bfloat16 and platform.machine() == "x86_64"
    return not emulates or torch.cpu._is_avx512_bf16_supported()


def outruns_kernels(dtype: torch.dtype) -> bool:
    """Whether oneDNN has instructions for this type that the C kernels do not use."""
    if not has_instructions(dtype):
        return False
    paired = dtype == torch.bfloat16 and platform.machine() == "x86_64"
    return not paired or torch.cpu._is_amx_tile_supported()


def pack_linear(matrix: Tensor, bias: Tensor | None) -> LinearWeight:
    if _packable(matrix.dtype):
        matrix = torch.ops.mkldnn._reorder_linear_weight(matrix, TYPICAL_ROWS)
    return LinearWeight(matrix, bias)


def linear(x: Tensor, weight: LinearWeight) -> Tensor:
    if not weight.matrix.is_mkldnn:
        return matmul.linear(x, weight)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight.matrix, weight.bias, "none", [], "")


def gated_linear(x: Tensor, weight: LinearWeight) -> Tensor:
    return matmul.silu_and_mul(linear(x, weight))
