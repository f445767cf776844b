"""Stand-ins for PyTorch's operators whose rounding follows the shape of their input.

Each takes the arguments of the operator that it stands for.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def total(
    x: Tensor, dims: list[int], keepdim: bool = False, *, dtype: Any = None, divisor: int = 1
) -> Tensor:
    """Adds the second half to the first, until one element is left."""
    dtype = dtype or x.dtype
    sums = x.movedim(dims[0], -1).to(torch.promote_types(dtype, torch.float32))
    sums = F.pad(sums, (0, (1 << (sums.shape[-1] - 1).bit_length()) - sums.shape[-1]))
    while sums.shape[-1] > 1:
        sums = torch.add(*sums.chunk(2, dim=-1))
    sums = (sums / divisor).to(dtype).movedim(-1, dims[0])
    return (sums if keepdim else sums.squeeze(dims[0])).contiguous()


def mean(x: Tensor, dims: list[int], keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return total(x, dims, keepdim, dtype=dtype, divisor=x.shape[dims[0]])


def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x.float() - x.amax(dim, keepdim=True)).exp()
    return (weights / total(weights, [dim], True)).to(torch.float32 if half_to_float else x.dtype)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Tensor, ...]:
    ordered = x.sort(dim=dim, descending=largest, stable=True)
    return tuple(part.narrow(dim, 0, k).contiguous() for part in ordered)


def scattered(x: Tensor) -> Tensor:
    """`x`, with gaps between its elements.

    On the CPU, PyTorch computes most of a dense tensor in vectors, and its end with the C library,
    which rounds otherwise. It computes all of this one with the C library.
    """
    return torch.stack([x, x], dim=-1)[..., 0]


def product_by_rows(left: Tensor, right: Tensor) -> Tensor:
    """As `torch.bmm`. Each row's call is the same, down to the alignment of its operands."""
    rows = (row.clone(memory_format=torch.contiguous_format) for row in left.unbind(1))
    return torch.cat([torch.bmm(row[:, None], right) for row in rows], dim=1)
