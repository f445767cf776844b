"""A ring of slots in shared memory, filled by one partition of warps and read by others.

A ring is (slots, full, free), with one barrier of each kind to a slot. Every partition counts its
own steps; step n uses slot n % size.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

PANEL = gl.constexpr(64)  # 16-bit columns in one 128-byte swizzle, and so in one copy
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
# Two groups of four warps compute, with most of the registers; the copying warps need few.
READER_REGISTERS, COPIER_REGISTERS = gl.constexpr(232), gl.constexpr(40)
LAUNCH = {"num_warps": 4, "maxnreg": 168}
sync_group = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


@gluon.jit
def make_ring(
    DTYPE: gl.constexpr,
    SIZE: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    READERS: gl.constexpr = 2,
    LAYOUT: gl.constexpr = TILE_LAYOUT,
) -> gl.tuple:
    slots = gl.allocate_shared_memory(DTYPE, [SIZE, ROWS, COLUMNS], LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(full.index(index), 1)
        mbarrier.init(free.index(index), READERS)
    return slots, full, free


@gluon.jit
def stage_of(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % ring[0].shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // ring[0].shape[0] & 1).to(gl.int32)


@gluon.jit
def await_vacancy(ring: gl.tuple, step: gl.tensor) -> None:
    mbarrier.wait(ring[2].index(stage_of(ring, step)), _phase(ring, step) ^ 1)


@gluon.jit
def publish(ring: gl.tuple, step: gl.tensor) -> None:
    """For a slot that was filled by stores, once they are fenced."""
    mbarrier.arrive(ring[1].index(stage_of(ring, step)))


@gluon.jit
def claim(ring: gl.tuple, step: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Wait until the slot is free. Returns the barrier on which copies of BYTES must land."""
    await_vacancy(ring, step)
    landed = ring[1].index(stage_of(ring, step))
    mbarrier.expect(landed, BYTES)
    return landed


@gluon.jit
def await_slot(ring: gl.tuple, step: gl.tensor) -> None:
    mbarrier.wait(ring[1].index(stage_of(ring, step)), _phase(ring, step))


@gluon.jit
def slot_of(ring: gl.tuple, step: gl.tensor) -> gl.shared_memory_descriptor:
    return ring[0].index(stage_of(ring, step))


@gluon.jit
def release(ring: gl.tuple, step: gl.tensor, when: gl.tensor = True) -> None:
    mbarrier.arrive(ring[2].index(stage_of(ring, step)), pred=when)
