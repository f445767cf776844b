"""The gated linear layer for many tokens, in Gluon: the activation never leaves the registers.

One program stays on each processor and works through tiles of the output. In it, one warp copies
blocks of the input and of the gate and up weights into a ring in shared memory, and two warp groups
each multiply half of the tile's tokens by all of its weights. Both are of a 16-bit type, or both
are FP8 with a scale to each row.
"""

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu.attention import tiling
from headrace.platforms.gpu.chaining import await_inputs, chain
from headrace.platforms.gpu.matmul import locate
from headrace.platforms.gpu.quantized.linear import vendor_takes
from headrace.platforms.gpu.quantized.packing import Packed
from headrace.platforms.gpu.quantized.rounding import round_inputs
from headrace.platforms.hopper.ring import (
    COPIER_REGISTERS,
    LAUNCH,
    PANEL,
    READER_REGISTERS,
    TILE_LAYOUT,
    await_slot,
    claim,
    make_ring,
    release,
    stage_of,
    sync_group,
)

TOKENS = gl.constexpr(128)  # in a tile
OUTPUTS = gl.constexpr(128)
STAGES = gl.constexpr(4)
BAND = gl.constexpr(32)  # tiles down
BLOCK_BYTES = gl.constexpr(2 * PANEL.value)  # of a row, in one slot of the ring


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """A tile's first token and output."""
    down, across = locate(tile, sizes[0], sizes[1], BAND)
    return down * TOKENS, across * OUTPUTS


@gluon.jit
def _copy_blocks(
    x: gl.tensor,
    matrix: gl.tensor,
    inputs: gl.shared_memory_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
) -> None:
    DEPTH: gl.constexpr = inputs.shape[2]
    weights = ring[0]._reinterpret(x.dtype, [2 * STAGES, OUTPUTS, DEPTH], inputs.layout)
    step = 0
    for tile in range(gl.program_id(0), sizes[0] * sizes[1], gl.num_programs(0)):
        token, output = _corner(tile, sizes)
        for block in range(sizes[2]):
            stage, column = stage_of(ring, step), block * DEPTH
            landed = claim(ring, step, (TOKENS + 2 * OUTPUTS) * BLOCK_BYTES)
            tma.async_copy_global_to_shared(x, [token, column], landed, inputs.index(stage))
            for half in gl.static_range(2):
                corner = [half * sizes[1] * OUTPUTS + output, column]
                tma.async_copy_global_to_shared(
                    matrix, corner, landed, weights.index(2 * stage + half)
                )
            step += 1


@gluon.jit
def _scale(
    sums: gl.tensor, scales: gl.tuple, tokens: gl.tensor, token: gl.tensor, row: gl.tensor
) -> gl.tensor:
    """`sums` begins at this token, and this row of the weights."""
    down = token + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))
    across = row + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    by_token, by_row = gl.load(scales[0] + down, down < tokens), gl.load(scales[1] + across)
    return sums * (by_token[:, None] * by_row[None, :])


@gluon.jit
def _multiply(
    target: gl.tuple,
    staging: gl.shared_memory_descriptor,
    inputs: gl.shared_memory_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    HALF: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = TOKENS // 2
    DEPTH: gl.constexpr = inputs.shape[2]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * OUTPUTS, DEPTH // 4])
    result, scales, tokens = target
    inputs = inputs._reinterpret(inputs.dtype, [2 * STAGES, ROWS, DEPTH], inputs.layout)
    step = 0
    for tile in range(gl.program_id(0), sizes[0] * sizes[1], gl.num_programs(0)):
        summing = warpgroup_mma_init(gl.zeros([ROWS, 2 * OUTPUTS], gl.float32, LAYOUT))
        for block in range(sizes[2]):
            await_slot(ring, step)
            stage = stage_of(ring, step)
            left, right = inputs.index(2 * stage + HALF), ring[0].index(stage).permute((1, 0))
            summing = warpgroup_mma(left, right, summing, is_async=True)
            summing = warpgroup_mma_init(warpgroup_mma_wait(1, [summing]))
            release(ring, step - 1, when=block > 0)
            step += 1
        sums = warpgroup_mma_wait(0, [summing])
        release(ring, step - 1)

        gate, up = gl.split(gl.permute(gl.reshape(sums, [ROWS, 2, OUTPUTS]), (0, 2, 1)))
        token, output = _corner(tile, sizes)
        token += HALF * ROWS
        if inputs.dtype.is_fp8():
            gate = _scale(gate, scales, tokens, token, output)
            up = _scale(up, scales, tokens, token, sizes[1] * OUTPUTS + output)
        gated = (gate * up / (1 + gl.exp(-gate))).to(result.dtype)
        tma.store_wait(0)
        sync_group()
        staging.index(HALF).store(gated)
        fence_async_shared()
        sync_group()
        tma.async_copy_shared_to_global(result, [token, output], staging.index(HALF))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens", "down", "across", "blocks"])
def gated_kernel(
    x: gl.tensor,
    matrix: gl.tensor,
    result: gl.tensor,
    scales: gl.tuple,
    tokens: gl.tensor,
    down: gl.tensor,
    across: gl.tensor,
    blocks: gl.tensor,
    CHAINED: gl.constexpr,
) -> None:
    """The output is `down` by `across` tiles, and each is a sum over `blocks`.

    `scales` are those of FP8 tokens and weights, and otherwise there are none.
    """
    DEPTH: gl.constexpr = x.block_shape[1]
    LAYOUT: gl.constexpr = x.layout
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, DEPTH], LAYOUT)
    staging = gl.allocate_shared_memory(result.dtype, [2, TOKENS // 2, OUTPUTS], TILE_LAYOUT)
    # The ring holds the weights, and its barriers cover the inputs too.
    ring = make_ring(x.dtype, STAGES, 2 * OUTPUTS, DEPTH, LAYOUT=LAYOUT)
    target, sizes = (result, scales, tokens), (down, across, blocks)
    fence_async_shared()
    await_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_multiply, (target, staging, inputs, ring, sizes, gl.constexpr(0))),
            (_multiply, (target, staging, inputs, ring, sizes, gl.constexpr(1))),
            (_copy_blocks, (x, matrix, inputs, ring, sizes)),
        ],
        [4, 1],
        [READER_REGISTERS, COPIER_REGISTERS],
    )


def covers(x: Tensor, weight: LinearWeight) -> bool:
    """With more inputs the activation is a small share of the work, and cuBLAS is as fast."""
    tokens, inputs = x.shape
    aligned = inputs % PANEL.value == 0 and len(weight.matrix) % (2 * OUTPUTS.value) == 0
    plain = weight.bias is None and x.element_size() == 2 and x.is_contiguous()
    return tokens > 1024 and inputs <= 2048 and aligned and plain


def covers_fp8(x: Tensor, matrix: Packed) -> bool:
    """It stands in for the vendor's product, which is as fast for few tokens or few tiles."""
    across, ragged = divmod(matrix.outputs, 2 * OUTPUTS.value)
    fills = 4 * cdiv(len(x), TOKENS.value) * across >= 3 * tiling.device_size(x.device).processors
    plain = matrix.rounds_inputs and matrix.tensors.bias is None and vendor_takes(x, matrix)
    return len(x) > 3 * TOKENS.value and fills and plain and not ragged


def gated_linear(x: Tensor, matrix: Tensor) -> Tensor:
    return _launch(x, matrix, (), x.dtype)


def gated_fp8(x: Tensor, matrix: Packed, chained: bool) -> Tensor:
    codes, scales = round_inputs(x.contiguous(), matrix.form, chained)
    weights = matrix.tensors.low[0].view(codes.dtype)
    return _launch(codes, weights, (scales, matrix.tensors.row_scales), x.dtype)


def _launch(x: Tensor, matrix: Tensor, scales: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(matrix) // 2
    result = x.new_empty(tokens, outputs, dtype=dtype)
    down, across = cdiv(tokens, TOKENS.value), outputs // OUTPUTS.value
    layout = gl.NVMMASharedLayout(BLOCK_BYTES.value, 8 * x.element_size(), rank=2)
    depth = BLOCK_BYTES.value // x.element_size()
    gated_kernel[(min(down * across, tiling.device_size(x.device).processors),)](
        TensorDescriptor.from_tensor(x, [TOKENS.value, depth], layout),
        TensorDescriptor.from_tensor(matrix, [OUTPUTS.value, depth], layout),
        TensorDescriptor.from_tensor(result, [TOKENS.value // 2, OUTPUTS.value], TILE_LAYOUT.value),
        scales, tokens, down, across, cdiv(inputs, depth), **LAUNCH, **chain(True),
    )  # fmt: skip
    return result
