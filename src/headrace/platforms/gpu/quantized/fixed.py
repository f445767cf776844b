"""One token's products with 4-bit codes, in integers, on NVIDIA's GPUs.

One instruction multiplies two codes by two 16-bit inputs and adds them up, where floats take two
for each code. A run of inputs gets a scale of its own, so those within 2 ** -7 of its largest keep
every bit of a bfloat16, and the others lose at most 2 ** -16 of that largest.
"""

import triton
import triton.language as tl

LARGEST = tl.constexpr(32767.0)
ROUNDER = tl.constexpr(1.5 * 2.0**23)  # added to a float, leaves its integer in the low bits
TINY = tl.constexpr(2.0**-100)


@triton.jit
def dot_halves(
    pairs: tl.tensor, codes: tl.tensor, total: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    """`total` plus two int16 times the two bytes in the "lo" or "hi" half of `codes`."""
    return tl.inline_asm_elementwise(
        "dp2a." + HALF + ".s32.u32 $0, $1, $2, $3;", "=r,r,r,r", [pairs, codes, total],
        tl.int32, True, 1,
    )  # fmt: skip


@triton.jit
def _sum_bytes(
    codes: tl.tensor, first: tl.tensor, second: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Word t of `codes` has a byte for inputs 2t of `first` and of `second`, then for 2t + 1."""
    low = tl.fma(first, scale, ROUNDER).to(tl.int32, bitcast=True) & 0xFFFF
    pairs = low | tl.fma(second, scale, ROUNDER).to(tl.int32, bitcast=True) << 16
    even, odd = tl.split(tl.reshape(pairs, [1, pairs.shape[1], 4, 2]))
    sums = dot_halves(even, codes, tl.zeros(codes.shape, tl.int32), "lo")
    return dot_halves(odd, codes, sums, "hi")


@triton.jit
def run_sums(words: tl.tensor, pieces: tl.tuple) -> tl.tensor:
    """[rows, runs] sums of [rows, runs, 4] words times the four [1, runs, 8] pieces of inputs."""
    largest = tl.maximum(
        tl.maximum(tl.abs(pieces[0]), tl.abs(pieces[1])),
        tl.maximum(tl.abs(pieces[2]), tl.abs(pieces[3])),
    )
    step = tl.maximum(tl.max(largest, 2), TINY) * (1 / LARGEST)
    scale = (1 / step)[:, :, None]
    low = _sum_bytes(words & 0x0F0F0F0F, pieces[0], pieces[2], scale)
    high = _sum_bytes(words & -0x0F0F0F10, pieces[1], pieces[3], scale)  # 16 times too large
    return (tl.sum(low, 2) + (tl.sum(high, 2) >> 4)).to(tl.float32) * step
