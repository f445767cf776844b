"""Linear layers for any number of tokens, in Gluon. Every tile gives the same bits.

An output is one chain of tensor-core steps along the inputs, never split, so tiles are free to
follow the count of tokens. One program stays on each processor and works through tiles. In it, one
warp copies blocks of the input and the weights into a ring in shared memory, and one or two warp
groups multiply. A tensor-core step has 64 rows on its left, so with fewer tokens than that the
weights go there. The ring's first weights are on their way while earlier kernels still run.
"""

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
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu.attention import tiling
from headrace.platforms.gpu.matmul import locate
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
)
from headrace.platforms.hopper.tiles import Tile

BAND = gl.constexpr(32)  # tiles down
LEFT_ROWS = gl.constexpr(64)
STORED_AT_ONCE = gl.constexpr(8192)  # outputs of a warp group; they pass through shared memory
ONE_GROUP = {"num_warps": 4, "maxnreg": 128}  # so that two programs fit a processor


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple, T: gl.constexpr, GATED: gl.constexpr) -> gl.tuple:
    """A tile's first token and output."""
    down, across = locate(tile, sizes[0], sizes[1], BAND)
    return down * T.tokens, across * (T.columns // (1 + GATED))


@gluon.jit
def _copy(
    source: gl.tensor,
    target: gl.shared_memory_descriptor,
    rows: gl.tuple,
    block: gl.tensor,
    stage: gl.tensor,
    landed: gl.shared_memory_descriptor,
    T: gl.constexpr,
) -> None:
    """One block of inputs, from each of the runs of `source` that start at `rows`."""
    PANELS: gl.constexpr = T.depth // PANEL
    RUNS: gl.constexpr = len(rows)
    boxes = target._reinterpret(
        source.dtype, [T.stages * PANELS * RUNS, source.block_shape[0], PANEL], TILE_LAYOUT
    )
    for panel in gl.static_range(PANELS):
        for run in gl.static_range(RUNS):
            box = boxes.index((stage * PANELS + panel) * RUNS + run)
            corner = [rows[run], block * T.depth + panel * PANEL]
            tma.async_copy_global_to_shared(source, corner, landed, box)


@gluon.jit
def _copy_blocks(
    x: gl.tensor,
    matrix: gl.tensor,
    inputs: gl.shared_memory_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    outputs: gl.tensor,
    T: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    step, early = 0, gl.minimum(sizes[2], T.stages)
    for tile in range(gl.program_id(0), sizes[0] * sizes[1], gl.num_programs(0)):
        token, output = _corner(tile, sizes, T, GATED)
        if GATED:  # noqa: SIM108
            rows = output, outputs + output
        else:
            rows = (output,)  # type: ignore[assignment]
        for block in range(sizes[2]):
            stage = stage_of(ring, step)
            landed = claim(ring, step, (T.tokens + T.columns) * T.depth * 2)
            _copy(matrix, ring[0], rows, block, stage, landed, T)
            if step >= early:
                _copy(x, inputs, (token,), block, stage, landed, T)
            step += 1
            if step == early:
                # Nothing is written until these inputs land, so no other warp needs to wait.
                gdc_wait()
                for owed in range(early):
                    _copy(x, inputs, (token,), owed, owed, ring[1].index(owed), T)


@gluon.jit
def _halves(sums: gl.tensor) -> gl.tuple:
    paired = gl.reshape(sums, [sums.shape[0], 2, sums.shape[1] // 2])
    return gl.split(gl.permute(paired, (0, 2, 1)))


@gluon.jit
def _add_bias(sums: gl.tensor, bias: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    column = first + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    return sums + gl.load(bias + column, column < end).to(gl.float32)[None, :]


@gluon.jit
def _store(values: gl.tensor, target: gl.tuple, token: gl.tensor, output: gl.tensor) -> None:
    result, _, tokens, outputs = target
    ROWS: gl.constexpr = values.shape[0]
    WIDTH: gl.constexpr = values.shape[1]
    ACROSS: gl.constexpr = WIDTH // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    row = token + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = output + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    rounded = gl.convert_layout(values.to(result.dtype.element_ty), LAYOUT)
    inside = (row < tokens) & (column < outputs)
    gl.store(result + row.to(gl.int64) * outputs + column, rounded, inside)


@gluon.jit
def _finish(
    sums: gl.tensor, target: gl.tuple, token: gl.tensor, output: gl.tensor, BIASED: gl.constexpr,
    GATED: gl.constexpr,
) -> None:  # fmt: skip
    """`sums` is [tokens, columns]. If GATED, its columns are gates and then as many ups."""
    _, bias, _, outputs = target
    if GATED:
        gate, up = _halves(sums)
        if BIASED:
            gate = _add_bias(gate, bias, output, outputs)
            up = _add_bias(up, bias + outputs, output, outputs)
        sums = gate * up / (1 + gl.exp(-gate))
    elif BIASED:
        sums = _add_bias(sums, bias, output, outputs)
    if sums.numel > STORED_AT_ONCE:
        first, second = _halves(sums)
        _store(first, target, token, output)
        _store(second, target, token, output + first.shape[1])
    else:
        _store(sums, target, token, output)


@gluon.jit
def _multiply(
    target: gl.tuple,
    inputs: gl.shared_memory_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    T: gl.constexpr,
    BIASED: gl.constexpr,
    GATED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = T.depth // PANEL
    ROWS: gl.constexpr = T.tokens // T.groups
    SWAPPED: gl.constexpr = T.tokens < LEFT_ROWS
    SHAPE: gl.constexpr = (T.columns, ROWS) if SWAPPED else (ROWS, T.columns)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE[1], 16])
    xs = inputs._reinterpret(inputs.dtype, [T.stages * PANELS * T.groups, ROWS, PANEL], TILE_LAYOUT)
    weights = ring[0]._reinterpret(inputs.dtype, [T.stages * PANELS, T.columns, PANEL], TILE_LAYOUT)
    step = 0
    for tile in range(gl.program_id(0), sizes[0] * sizes[1], gl.num_programs(0)):
        summing = warpgroup_mma_init(gl.zeros(SHAPE, gl.float32, LAYOUT))
        for block in range(sizes[2]):
            await_slot(ring, step)
            for panel in gl.static_range(PANELS):
                at = stage_of(ring, step) * PANELS + panel
                x, weight = xs.index(at * T.groups + GROUP), weights.index(at)
                if SWAPPED:
                    summing = warpgroup_mma(weight, x.permute((1, 0)), summing, is_async=True)
                else:
                    summing = warpgroup_mma(x, weight.permute((1, 0)), summing, is_async=True)
            summing = warpgroup_mma_init(warpgroup_mma_wait(PANELS, [summing]))
            release(ring, step - 1, when=block > 0)
            step += 1
        sums = warpgroup_mma_wait(0, [summing])
        release(ring, step - 1)
        if SWAPPED:  # so that one thread holds a gate and its up
            BY_TOKEN: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
            sums = gl.convert_layout(gl.permute(sums, (1, 0)), BY_TOKEN)
        token, output = _corner(tile, sizes, T, GATED)
        _finish(sums, target, token + GROUP * ROWS, output, BIASED, GATED)


@gluon.jit(do_not_specialize=["tokens", "down", "across", "blocks"])
def hopper_linear_kernel(
    x: gl.tensor,
    matrix: gl.tensor,
    bias: gl.tensor,
    result: gl.tensor,
    tokens: gl.tensor,
    outputs: gl.tensor,
    down: gl.tensor,
    across: gl.tensor,
    blocks: gl.tensor,
    T: gl.constexpr,
    BIASED: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """The result is `down` by `across` tiles, and each is a sum over `blocks`."""
    gdc_launch_dependents()
    PANELS: gl.constexpr = T.depth // PANEL
    inputs = gl.allocate_shared_memory(x.dtype, [T.stages, PANELS * T.tokens, PANEL], TILE_LAYOUT)
    # The ring holds the weights, and its barriers cover the inputs too.
    ring = make_ring(x.dtype, T.stages, PANELS * T.columns, PANEL, T.groups)
    target, sizes = (result, bias, tokens, outputs), (down, across, blocks)
    fence_async_shared()
    if T.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (target, inputs, ring, sizes, T, BIASED, GATED, gl.constexpr(0))),
                (_copy_blocks, (x, matrix, inputs, ring, sizes, outputs, T, GATED)),
            ],
            [1],
            [COPIER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (target, inputs, ring, sizes, T, BIASED, GATED, gl.constexpr(0))),
                (_multiply, (target, inputs, ring, sizes, T, BIASED, GATED, gl.constexpr(1))),
                (_copy_blocks, (x, matrix, inputs, ring, sizes, outputs, T, GATED)),
            ],
            [4, 1],
            [READER_REGISTERS, COPIER_REGISTERS],
        )


def covers(weight: LinearWeight) -> bool:
    """The copy engine needs rows that start on 16 bytes. A few rows would not fill its box."""
    matrix = weight.matrix
    aligned = matrix.data_ptr() % 16 == 0 and matrix.shape[1] % 8 == 0 and matrix.is_contiguous()
    return matrix.element_size() == 2 and aligned and min(matrix.shape) >= PANEL.value


def linear(x: Tensor, weight: LinearWeight, gated: bool, tile: Tile) -> Tensor:
    (tokens, inputs), (matrix, bias), runs = x.shape, weight, 1 + gated
    if x.stride() != (inputs, 1) or x.data_ptr() % 16:
        x = x.new_empty(x.shape).copy_(x)
    result = x.new_empty(tokens, len(matrix) // runs)
    down, across = cdiv(tokens, tile.tokens), cdiv(len(matrix), tile.columns)
    # As few programs as need no more laps, so that all of them share the memory to the end.
    laps = cdiv(down * across, tiling.device_size(x.device).processors)
    rows, launch = tile.columns // runs, ONE_GROUP if tile.groups == 1 else LAUNCH
    hopper_linear_kernel[(cdiv(down * across, laps),)](
        TensorDescriptor.from_tensor(x, [tile.tokens, PANEL.value], TILE_LAYOUT.value),
        TensorDescriptor.from_tensor(matrix, [rows, PANEL.value], TILE_LAYOUT.value),
        result if bias is None else bias, result,
        tokens, result.shape[1], down, across, cdiv(inputs, tile.depth),
        tile, bias is not None, gated, **launch, launch_pdl=True,
    )  # fmt: skip
    return result
