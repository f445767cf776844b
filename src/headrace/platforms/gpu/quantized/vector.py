"""One token, where reading the weights should be all that takes time.

At four bits a weight, memory leaves time for under five instructions on each. So a code is only
masked, and multiplied as the subnormal float that it then is; zeros and scales apply to sums. A
thread takes 16 bytes of each of eight rows, which share its work on the inputs. Where it applies,
`fixed` does the same sums in a quarter fewer instructions.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.experts import Gating
from headrace.platforms.gpu.chaining import await_inputs, chain
from headrace.platforms.gpu.experts.product import activate, below
from headrace.platforms.gpu.quantized import packing, tiling
from headrace.platforms.gpu.quantized.decoding import (
    RUN,
    byte_values,
    code_pairs,
    fp4_bits,
    lift,
    load_planes,
    scale_values,
    sharing,
)
from headrace.platforms.gpu.quantized.fixed import run_sums
from headrace.platforms.gpu.quantized.packing import Packed

PIECE = tl.constexpr(packing.PIECE)
ROWS = tl.constexpr(4)  # in each of a program's two sets
BOOST = tl.constexpr(2.0**64)  # of the inputs, so that their products with subnormals are normal


@triton.constexpr_function
def _taken(form: packing.Form) -> int:
    """The inputs that a thread takes at a time."""
    return 16 if form.low == 8 else packing.RUN


@triton.jit
def _read(
    W: tl.tuple, F: tl.constexpr, expert: tl.tensor, output: tl.tensor, real: tl.tensor,
    START: tl.constexpr, UNITS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The planes of [ROWS, units], and for each group in a unit its scales, zeros and minimums."""
    TAKEN: tl.constexpr = _taken(F)
    RUNS: tl.constexpr = (INPUTS + RUN - 1) // RUN
    WHOLE: tl.constexpr = START + UNITS * TAKEN <= INPUTS
    row = expert * OUTPUTS + output.to(tl.int64)
    if F.low == 8:
        at = START + tl.arange(0, UNITS * TAKEN)[None, :]
        inside = real[:, None] if WHOLE else real[:, None] & (at < RUNS * RUN)
        source = W.low + row[:, None] * (RUNS * RUN) + at
        codes = tl.load(source, inside, 0, eviction_policy="evict_first")
        planes = tl.split(tl.permute(tl.reshape(codes, [ROWS, UNITS, 2, PIECE]), (0, 1, 3, 2)))
    else:
        planes = load_planes(W, F, row, real, START // RUN, RUNS, UNITS, WHOLE, "evict_first")
    scales: tl.tuple = ()
    zeros: tl.tuple = ()
    minimums: tl.tuple = ()
    if F.group > 0:
        for first in tl.static_range(START, START + TAKEN, sharing(F.group, TAKEN)):
            at = first + tl.arange(0, UNITS)[None, :] * TAKEN
            index = (expert * tl.cdiv(INPUTS, F.group) + at // F.group) * OUTPUTS + output[:, None]
            inside = real[:, None] if WHOLE else real[:, None] & (at < INPUTS)
            scales += (tl.load(W.scales + index, inside, 0),)
            if W.zeros is not None:
                zeros += (tl.load(W.zeros + index, inside, 0),)
            if W.minimums is not None:
                minimums += (tl.load(W.minimums + index, inside, 0),)
    return planes, scales, zeros, minimums


@triton.jit
def _piece(planes: tl.tuple, x: tl.tensor, F: tl.constexpr, J: tl.constexpr) -> tl.tensor:
    """[ROWS, units] sums over the Jth piece of each unit, of codes' values times `x`."""
    if F.low == 8:
        return tl.sum(byte_values(planes[J], F) * x, 2)
    else:
        pairs = code_pairs(planes, F, J)
        if F.element == "fp4":
            pairs = fp4_bits(pairs, lift(F, J), 7)
            even, odd, boosts = pairs << 16, pairs & -0x10000, BOOST
        else:  # an even code goes back to where it lay, which saves both shifts
            even, odd = (pairs & 0xFFFF) << J // 2 * 8, pairs & -0x10000
            is_odd = tl.arange(0, PIECE)[None, None, :] % 2 == 1
            boosts = tl.where(is_odd, 2.0**-16, 2.0 ** -(J // 2 * 8)) * (BOOST / (1 << lift(F, J)))
        values = tl.reshape(tl.join(even, odd), [ROWS, x.shape[1], PIECE])
        return tl.sum(values.to(tl.float32, bitcast=True) * (x * boosts), 2)


@triton.jit
def _multiply(
    read: tl.tuple, pieces: tl.tuple, total: tl.tensor, F: tl.constexpr, FIXED: tl.constexpr
) -> tl.tensor:
    planes, scales, zeros, minimums = read
    UNIT: tl.constexpr = 1.0 if F.low == 8 else 2.0 ** (126 if F.element == "fp4" else 149) / BOOST
    SHARE: tl.constexpr = sharing(F.group, _taken(F)) // PIECE
    for group in tl.static_range(len(pieces) // SHARE):
        inputs = pieces[group * SHARE]
        for j in tl.static_range(group * SHARE + 1, (group + 1) * SHARE):
            inputs += pieces[j]
        if FIXED:  # an input that is not a number reaches the result with the zeros, below
            sums = run_sums(planes[0], pieces)
        else:
            sums = _piece(planes, pieces[group * SHARE], F, group * SHARE)
            for j in tl.static_range(group * SHARE + 1, (group + 1) * SHARE):
                sums += _piece(planes, pieces[j], F, j)
            sums *= UNIT
        if len(zeros) > 0:
            sums -= zeros[group].to(tl.float32) * tl.sum(inputs, 2)
        elif F.zero != 0:
            sums -= F.zero * tl.sum(inputs, 2)
        if len(scales) > 0:
            sums *= scale_values(scales[group], F).to(tl.float32)
        total += sums
        if len(minimums) > 0:
            total -= minimums[group].to(tl.float32) * tl.sum(inputs, 2)
    return total


@triton.jit
def _read_inputs(
    x: tl.tensor, order: tl.tensor, START: tl.constexpr, UNITS: tl.constexpr, TAKEN: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A [1, units, PIECE] tensor for each piece of a unit."""
    pieces: tl.tuple = ()
    unit = tl.arange(0, UNITS)[None, :, None]
    for first in tl.static_range(START, START + TAKEN, PIECE):
        at = first + unit * TAKEN + tl.arange(0, PIECE)[None, None, :]
        inside = (
            tl.full(at.shape, True, tl.int1) if START + UNITS * TAKEN <= INPUTS else at < INPUTS
        )
        if order is not None:
            at = tl.load(order + at, inside, 0)
        pieces += (tl.load(x + at, inside, 0.0).to(tl.float32),)
    return pieces


@triton.jit
def _adjust(total: tl.tensor, W: tl.tuple, row: tl.tensor, real: tl.tensor) -> tl.tensor:
    if W.row_scales is not None:
        total *= tl.load(W.row_scales + row, real)
    if W.bias is not None:
        total += tl.load(W.bias + row, real).to(tl.float32)
    return total


@triton.jit
def quantized_vector_kernel(
    x: tl.tensor,
    W: tl.tuple,
    result: tl.tensor,
    experts: tl.tensor,
    F: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    GATING: tl.constexpr,
    UNITS: tl.constexpr,
    FIXED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes ROWS of each half of the outputs, which under a GATING are gates and ups.

    With `experts`, the grid's second axis runs over them, and the input of each lies STRIDE on.
    """
    HALF: tl.constexpr = (OUTPUTS + 1) // 2
    first = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    second, rank = HALF + first, tl.program_id(1)
    real, also = below(first, HALF, ROWS), below(first, OUTPUTS - HALF, ROWS)
    if OUTPUTS % 2 == 1:
        also = second < OUTPUTS
    expert = 0
    if experts is not None:
        await_inputs(CHAINED)
        expert = tl.load(experts + rank).to(tl.int64)
        if expert >= EXPERTS:
            return
    firsts = _read(W, F, expert, first, real, 0, UNITS, OUTPUTS, INPUTS)
    seconds = _read(W, F, expert, second, also, 0, UNITS, OUTPUTS, INPUTS)
    if experts is None:  # weights never change, so those were read beside earlier kernels
        await_inputs(CHAINED)

    gates, ups = tl.zeros([ROWS, UNITS], tl.float32), tl.zeros([ROWS, UNITS], tl.float32)
    order = None if W.order is None else W.order + expert * INPUTS
    STEP: tl.constexpr = UNITS * _taken(F)
    for end in tl.static_range(STEP, INPUTS + STEP, STEP):
        pieces = _read_inputs(x + rank * STRIDE, order, end - STEP, UNITS, _taken(F), INPUTS)
        gates = _multiply(firsts, pieces, gates, F, FIXED)
        if end < INPUTS:
            firsts = _read(W, F, expert, first, real, end, UNITS, OUTPUTS, INPUTS)
        ups = _multiply(seconds, pieces, ups, F, FIXED)
        if end < INPUTS:
            seconds = _read(W, F, expert, second, also, end, UNITS, OUTPUTS, INPUTS)

    gate, up = tl.split(tl.sum(tl.join(gates, ups), 1))
    gate = _adjust(gate, W, expert * OUTPUTS + first, real)
    up = _adjust(up, W, expert * OUTPUTS + second, also)
    if GATING is not None:
        tl.store(result + rank * HALF + first, activate(gate, up, GATING), real)
    else:
        tl.store(result + rank * OUTPUTS + first, gate, real)
        tl.store(result + rank * OUTPUTS + second, up, also)


def _in_integers(x: Tensor, form: packing.Form) -> bool:
    nibbles = (form.element, form.low, form.high) == ("uint", 4, 0) and form.group % RUN.value == 0
    return nibbles and x.element_size() == 2 and tiling.reaches(x.device, tiling.FIXED_CHIP)


def project(
    x: Tensor, matrix: Packed, gating: Gating | None, chained: bool, experts: Tensor | None = None
) -> Tensor:
    """One row for each of `experts`, from the one row of `x` or from a row of it each."""
    form, tensors, inputs, _ = matrix
    count, outputs = 1 if experts is None else experts.numel(), matrix.outputs
    result = x.new_empty(count, outputs // 2 if gating else outputs)
    programs = triton.cdiv(outputs, 2 * ROWS.value)
    fixed = _in_integers(x, form)
    units = tiling.choose_threads(x, inputs // _taken(form), programs * count, fixed)
    quantized_vector_kernel[(programs, count)](
        x, tensors, result, experts, form, len(tensors.low), outputs, inputs,
        inputs * (len(x) > 1), gating, units, fixed,
        num_warps=units // 32, **chain(chained),
    )  # fmt: skip
    return result
