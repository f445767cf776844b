"""Matrix products whose sums are taken in the order of the inputs, however many tokens there are.

The vendor's library is faster, but chooses its kernel, and so its rounding, by the count of tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu.chaining import await_inputs, chain
from headrace.platforms.gpu.experts.product import below, multiply
from headrace.platforms.gpu.experts.tiling import Tile, uniform_tile

BAND = tl.constexpr(16)  # tiles down


@triton.jit
def locate(tile: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """A tile's place down and across. A band of tokens stays in L2 while the weights pass by."""
    top = tile // (BAND * across) * BAND
    height, within = min(BAND, down - top), tile - top * across
    return top + within % height, within // height


@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program ROWS tokens and COLUMNS of the WIDTH rows of the matrix.

    If GATED, it takes gate and up rows by turns, so that the two meet in one thread.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down, across = locate(tl.program_id(0), tl.cdiv(tokens, ROWS), ACROSS, BAND)
    token = (down * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = across * COLUMNS + tl.arange(0, COLUMNS)
    real, inside = token < tokens, below(column, WIDTH, COLUMNS)
    row = (column % 2 * (WIDTH // 2) + column // 2 if GATED else column).to(tl.int64)
    await_inputs(CHAINED)
    total = multiply(x + token * INPUTS, real, matrix + row * INPUTS, inside, INPUTS, DEPTH)
    if bias is not None:
        total += tl.load(bias + row, inside).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, [ROWS, COLUMNS // 2, 2]))
        total = gate * up / (1 + tl.exp(-gate))
    OUTPUTS: tl.constexpr = WIDTH // (1 + GATED)
    place = across * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(output + token[:, None] * OUTPUTS + place, total, real[:, None] & (place < OUTPUTS))


def linear(
    x: Tensor,
    weight: LinearWeight,
    gated: bool = False,
    chained: bool = False,
    tile: Tile | None = None,
) -> Tensor:
    tokens, (width, inputs), tile = len(x), weight.matrix.shape, tile or uniform_tile(x)
    output = x.new_empty(tokens, width // (1 + gated))
    linear_kernel[(triton.cdiv(tokens, tile.rows) * triton.cdiv(width, tile.columns),)](
        x.contiguous(), *weight, output, tokens, width, inputs, gated,
        **tile.options(), **chain(chained),
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def stacked_kernel(
    x: tl.tensor,
    matrices: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x is [tokens, stack, INPUTS], `matrices` [stack, WIDTH, INPUTS], and `output` as x."""
    member = tl.program_id(2).to(tl.int64)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real, inside, vector = token < tokens, column < WIDTH, token * tl.num_programs(2) + member
    weights = matrices + (member * WIDTH + column) * INPUTS
    total = multiply(x + vector * INPUTS, real, weights, inside, INPUTS, DEPTH)
    target = output + vector[:, None] * WIDTH + column[None, :]
    tl.store(target, total, real[:, None] & inside[None, :])


def stacked_product(left: Tensor, right: Tensor) -> Tensor:
    """As `torch.bmm`, with tokens down the left matrices."""
    (stack, tokens, inputs), width, tile = left.shape, right.shape[2], uniform_tile(left)
    output = left.new_empty(tokens, stack, width)
    stacked_kernel[triton.cdiv(tokens, tile.rows), triton.cdiv(width, tile.columns), stack](
        left.transpose(0, 1).contiguous(), right.mT.contiguous(), output,
        tokens, width, inputs, **tile.options(),
    )  # fmt: skip
    return output.transpose(0, 1).contiguous()
