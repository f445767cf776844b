"""The one form in which the kernels read every layout.

Codes of 8 bits stay row-major. Narrower ones lie in a low and perhaps a high *plane* of 1, 2 or 4
bits. A plane of four bits holds a *run* of 32 inputs in four int32 words: input 8j + 2t + p is
nibble j + 4p of word t. So one mask takes two neighbours from a word into the halves of a 16-bit
pair, and a word holds just what one thread must hand to a tensor core. A narrower plane lays two or
four such words over one another, each shifted up by the bits of those before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.errors import StartupError
from headrace.ops.layouts import E8M0_BIAS, Quantized
from headrace.platforms.codes import Codes, read_codes
from headrace.platforms.gpu.quantized import tiling

RUN = 32
PIECE = 8  # the inputs that a kernel decodes at a time, which must share a scale
ROUNDED_GROUP = 128  # of inputs that are rounded by groups
# NVIDIA's compute capabilities. AMD's MI300 has FP8 too, but of another kind than checkpoints hold.
FP8_CHIP, PAIRS_CHIP = (8, 9), (9, 0)
REPACKED = 1 << 25  # weights at a time


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    element: str  # as in `Codes`
    low: int  # bits in each plane
    high: int
    zero: int
    group: int  # or 0, if a row has one scale, which is then its row scale
    has_fp8: bool  # the device converts and multiplies FP8
    subtracts_pairs: bool  # and it has one instruction to subtract two bfloat16


class Tensors(NamedTuple):
    """Each has the experts in front, of which a dense layer has one."""

    low: Tensor  # int8 [outputs, padded inputs], or int32 [outputs, runs * bits]
    high: Any
    scales: Any  # [groups, outputs]. uint8 stands for E8M0, and int8 for E4M3
    zeros: Any  # like the scales, and so are the minimums
    minimums: Any
    row_scales: Any  # [outputs]
    bias: Any  # [outputs]
    order: Any  # [inputs]


OUTPUT_AXES = Tensors(1, 1, 2, 2, 2, 1, 1, None)  # type: ignore[arg-type]
TABLES = "scales", "zeros", "minimums"


class Packed(NamedTuple):
    form: Form
    tensors: Tensors
    inputs: int
    rounds_inputs: bool

    @property
    def outputs(self) -> int:
        return self.tensors.low.shape[1]


def pack(parts: Sequence[Quantized], bias: Tensor | None, dtype: torch.dtype) -> list[Packed]:
    """Matrices or stacks of one input. Neighbours that are alike are joined into one."""
    sizes = [part.shape[-2] for part in parts]
    biases = [None] * len(parts) if bias is None else bias.to(dtype).split(sizes, -1)
    alike: list[list[Packed]] = []
    for part, its_bias in zip(parts, biases, strict=True):
        packed = _pack_one(part, its_bias, dtype)
        if not alike or not _alike(alike[-1][0], packed):
            alike.append([])
        alike[-1].append(packed)
    return [_with_whole_words(_join(packs)) for packs in alike]


def _pack_one(layout: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Packed:
    outputs, inputs = layout.shape[-2:]
    pieces = []
    for codes in read_codes(layout, max(1, REPACKED // inputs), dtype):
        form, by_row = _repack(codes)
        pieces.append(by_row)
    low, high, *by_group, row_scales = (
        None if tensors[0] is None else torch.cat(tensors).unflatten(0, (-1, outputs))
        for tensors in zip(*pieces, strict=True)
    )
    assert low is not None
    order = getattr(layout, "order", None)
    scales, zeros, minimums = (None if t is None else t.mT.contiguous() for t in by_group)
    tensors = Tensors(
        low, high, scales, zeros, minimums, row_scales,
        None if bias is None else bias.flatten().clone().view(-1, outputs),
        None if order is None else order.reshape(-1, inputs),
    )  # fmt: skip
    in_hardware = form.element == "int8" or (form.element == "fp8" and form.has_fp8)
    plain = zeros is None and order is None and form.group in (0, ROUNDED_GROUP)
    asked = getattr(layout, "rounds_inputs", False) and dtype.itemsize == 2
    return Packed(form, tensors, inputs, asked and in_hardware and plain and inputs % RUN == 0)


def _repack(rows: Codes) -> tuple[Form, list[Any]]:
    """The form, and the first six of `Tensors`, all with the rows in front."""
    inputs, group = rows.codes.shape[1], rows.group
    scales: Tensor | None = rows.scales
    row_scales = rows.row_scales
    if group >= inputs and rows.zeros is None and rows.minimums is None:
        only = rows.scales[:, 0].float()
        only = torch.exp2(only - E8M0_BIAS) if rows.scales.dtype == torch.uint8 else only
        group, scales, row_scales = 0, None, only if row_scales is None else only * row_scales
    elif group >= inputs:
        group = inputs + -inputs % RUN
    elif group % PIECE:
        raise StartupError(
            f"The GPU kernels take quantized weights whose group size is a multiple of {PIECE}, "
            f"and this model's is {group}. Set kernels to reference, which is much slower."
        )
    if scales is not None and scales.dtype == torch.float8_e4m3fn:
        scales = scales.view(torch.int8)

    codes = F.pad(rows.codes, (0, -inputs % RUN)) if inputs % RUN else rows.codes
    low = 1 << (rows.bits.bit_length() - 1)
    high = rows.bits - low
    planes = [
        codes.view(torch.int8) if low == 8 else _plane(codes & (2**low - 1), low),
        _plane(codes >> low, high) if high else None,
    ]
    has_fp8, has_pairs = (tiling.reaches(codes.device, chip) for chip in (FP8_CHIP, PAIRS_CHIP))
    form = Form(rows.element, low, high, rows.zero, group, has_fp8, has_pairs)
    return form, [*planes, scales, rows.zeros, rows.minimums, row_scales]


def _plane(fields: Tensor, bits: int) -> Tensor:
    # [rows, run, byte of a half, nibble, word, layer, half], where j is (byte, nibble)
    fields = fields.view(len(fields), -1, 2, 2, bits, 4 // bits, 2)
    nibbles = fields[..., 0, :]
    for layer in range(1, 4 // bits):
        nibbles = nibbles | fields[..., layer, :] << layer * bits
    joined = nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4
    return joined.permute(0, 1, 3, 4, 2).reshape(len(fields), -1).view(torch.int32)


def _alike(a: Packed, b: Packed) -> bool:
    def kinds(packed: Packed) -> tuple[Any, ...]:
        return packed.form, packed.rounds_inputs, [t if t is None else t.dtype for t in packed[1]]

    order = a.tensors.order
    return kinds(a) == kinds(b) and (order is None or torch.equal(order, b.tensors.order))


def _join(packs: list[Packed]) -> Packed:
    if len(packs) == 1:
        return packs[0]
    fields = zip(OUTPUT_AXES, *(packed.tensors for packed in packs), strict=True)
    joined = (
        parts[0] if axis is None or parts[0] is None else torch.cat(parts, axis)
        for axis, *parts in fields
    )
    return packs[0]._replace(tensors=Tensors(*joined))


def _with_whole_words(packed: Packed) -> Packed:
    """Kernels read the word around a table's entry, so the last entry's word must be there."""

    def padded(table: Tensor | None) -> Tensor | None:
        if table is None or not (lacking := -table.nbytes % 4 // table.itemsize):
            return table
        return F.pad(table.flatten(), (0, lacking))[:-lacking].view(table.shape)

    tables: dict[str, Any] = {name: padded(getattr(packed.tensors, name)) for name in TABLES}
    return packed._replace(tensors=packed.tensors._replace(**tables))
