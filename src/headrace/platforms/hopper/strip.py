"""Linear layers for a few tokens, in Gluon, where reading the weights is all that takes time.

A program takes a strip of 16 rows of the matrix, and its warps divide the inputs among them. Both
operands go from memory straight into the registers that the tensor cores read, 16 bytes at a time.
It needs next to no shared memory, so the next kernel's programs fit beside it. While earlier
kernels still run, it reads its first weights and asks the L2 cache for those that follow.
"""

from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headrace.ops.matmul import LinearWeight
from headrace.platforms.hopper.tiles import Strip

ROWS = gl.constexpr(16)
RUN = gl.constexpr(8)  # inputs in one thread's load
EARLY = gl.constexpr(384)  # programs that can expect to start before their inputs are ready
PREFETCH = gl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b32 $0, 0; "
    "@p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@gluon.jit
def _along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Counts along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit
def _matrix_row(row: gl.tensor, OUTPUTS: gl.constexpr, GATED: gl.constexpr) -> gl.tensor:
    """If GATED, a strip is gates and then as many ups. Rows past the last repeat it."""
    WIDTH: gl.constexpr = ROWS // (1 + GATED)
    output = gl.minimum(gl.program_id(0) * WIDTH + row % WIDTH, OUTPUTS - 1)
    return (row // WIDTH * OUTPUTS + output).to(gl.int64)


@gluon.jit
def _read(
    rows: gl.tensor, columns: gl.tensor, BLOCK: gl.constexpr, INPUTS: gl.constexpr,
    EVICTION: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    FIRST: gl.constexpr = BLOCK * columns.numel
    if FIRST + columns.numel <= INPUTS:
        return gl.load(rows + columns + FIRST, eviction_policy=EVICTION)
    else:
        inside = columns < INPUTS - FIRST
        return gl.load(rows + columns + FIRST, inside, 0.0, eviction_policy=EVICTION)


@gluon.jit
def _prefetch(
    matrix: gl.tensor, OUTPUTS: gl.constexpr, INPUTS: gl.constexpr, GATED: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    FIRST: gl.constexpr = S.stages * S.warps * S.depth
    PROGRAMS: gl.constexpr = min(EARLY, (OUTPUTS * (1 + GATED) + ROWS - 1) // ROWS)
    SHARE: gl.constexpr = (S.prefetched << 20) // (PROGRAMS * ROWS * 2) // 64 * 64
    COUNT: gl.constexpr = min(SHARE, INPUTS - FIRST)
    if COUNT > 0:
        row = gl.arange(0, 32 * S.warps, gl.BlockedLayout([1], [32], [S.warps], [0]))
        source = matrix + _matrix_row(row % ROWS, OUTPUTS, GATED) * INPUTS + FIRST
        asks = ((row < ROWS) & (gl.program_id(0) < EARLY)).to(gl.int32)
        size = gl.full_like(row, 2 * COUNT)
        gl.inline_asm_elementwise(PREFETCH, "=r,l,r,r", [source, size, asks], gl.int32, False, 1)


@gluon.jit(do_not_specialize=["tokens"])
def strip_kernel(
    x: gl.tensor,
    matrix: gl.tensor,
    bias: gl.tensor,
    result: gl.tensor,
    tokens: gl.tensor,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
    GATED: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Tensors are [warps, rows, inputs] on the left and [warps, inputs, tokens] on the right."""
    WARPS: gl.constexpr = S.warps
    TOKENS: gl.constexpr = S.tokens
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, RUN)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, RUN)
    BLOCKS: gl.constexpr = (INPUTS + WARPS * S.depth - 1) // (WARPS * S.depth)
    rows = matrix + _matrix_row(_along(ROWS, 1, LEFT), OUTPUTS, GATED) * INPUTS
    across = _along(WARPS, 0, LEFT) * S.depth + _along(S.depth, 2, LEFT)
    inputs = x + gl.minimum(_along(TOKENS, 2, RIGHT), tokens - 1) * INPUTS
    down = _along(WARPS, 0, RIGHT) * S.depth + _along(S.depth, 1, RIGHT)

    weights: gl.tuple = ()
    for block in gl.static_range(min(S.stages, BLOCKS)):
        weights += (_read(rows, across, block, INPUTS, "evict_first"),)
    _prefetch(matrix, OUTPUTS, INPUTS, GATED, S)
    gdc_launch_dependents()
    gdc_wait()
    parts = (_read(inputs, down, 0, INPUTS, ""),)
    sums = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, SUMS)
    for block in gl.static_range(BLOCKS):
        if block + 1 < BLOCKS:
            parts += (_read(inputs, down, block + 1, INPUTS, ""),)  # type: ignore[assignment]
        sums = mma_v2(weights[block], parts[block], sums)
        if block + S.stages < BLOCKS:
            weights += (_read(rows, across, block + S.stages, INPUTS, "evict_first"),)

    total = gl.sum(sums, 0)
    if bias is not None:
        row = gl.arange(0, ROWS, gl.SliceLayout(1, total.type.layout))
        total += gl.load(bias + _matrix_row(row, OUTPUTS, GATED)).to(gl.float32)[:, None]
    if GATED:
        gate, up = gl.split(gl.permute(gl.reshape(total, [2, ROWS // 2, TOKENS]), (1, 2, 0)))
        total = gate * up / (1 + gl.exp(-gate))
    WIDTH: gl.constexpr = total.shape[0]
    output = gl.program_id(0) * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(1, total.type.layout))
    token = gl.arange(0, TOKENS, gl.SliceLayout(0, total.type.layout))[None, :]
    inside = (output[:, None] < OUTPUTS) & (token < tokens)
    gl.store(result + token * OUTPUTS + output[:, None], total.to(result.dtype.element_ty), inside)


def linear(x: Tensor, weight: LinearWeight, gated: bool, strip: Strip) -> Tensor:
    """For up to `strip.tokens` tokens, and a weight that `matmul.covers`."""
    (tokens, inputs), outputs = x.shape, len(weight.matrix) // (1 + gated)
    if x.stride() != (inputs, 1) or x.data_ptr() % 16:
        x = x.new_empty(x.shape).copy_(x)
    result = x.new_empty(tokens, outputs)
    strip_kernel[(cdiv(len(weight.matrix), ROWS.value),)](
        x, *weight, result, tokens, outputs, inputs, gated, strip,
        num_warps=strip.warps, maxnreg=strip.registers, launch_pdl=True,
    )  # fmt: skip
    return result
