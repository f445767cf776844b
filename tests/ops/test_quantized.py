"""Quantized weights against their own dequantized matrices. On a GPU, at real sizes too."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from headrace.diagnostics.quantized import LAYOUTS, random_blocks, random_scaled, ternary
from headrace.errors import StartupError
from headrace.ops import quantized
from headrace.ops.blocks import KINDS
from headrace.ops.contracts import Ops
from headrace.ops.experts import SILU, ExpertWeights, Gating, Routes
from headrace.ops.layouts import FP4_VALUES, Scaled
from headrace.ops.quantized import QuantizedExperts, QuantizedWeight
from tests.ops.cases import random_tensor

MAKERS = (
    LAYOUTS
    | {kind: partial(random_blocks, kind) for kind in KINDS}
    | {
        "fp8 weights": partial(random_scaled, "fp8"),
        "mxfp8": partial(random_scaled, "fp8", group=32, scales=torch.uint8),
        "int8 groups": partial(random_scaled, "int8", group=128, rounds_inputs=True),
        "int8 zeros": partial(random_scaled, "int8", zeros=True),
        "int4 rows": partial(random_scaled, "int4"),
        "int4 by 24": partial(random_scaled, "int4", group=24, zeros=True),
    }
)
CLAMPED = Gating(slope=1.702, shift=1.0, limit=1.5)
# What rounding costs: E4M3 keeps four bits, and int8 spreads 255 steps over about 8 deviations.
ROUNDING = {"fp8": 0.04, "int8": 0.015}


def worst_error(found, expected):
    return ((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max()


def precision(dtype):
    return 2 * max(torch.finfo(dtype).eps, 1e-5)


def check_linear(target, dtype, names, outputs, inputs, sizes, gated=False, biased=True):
    """The last token of several is padding."""
    on = {"dtype": dtype, "device": target.device}
    parts = [
        MAKERS[name]((outputs, inputs), seed, target.device) for seed, name in enumerate(names)
    ]
    bias = random_tensor(len(parts) * outputs, seed=3, **on) if biased else None
    matrix = torch.cat([part.dequantize() for part in parts])
    weight = target.ops.pack_quantized(QuantizedWeight(parts, bias), dtype)
    rounds = any(getattr(part, "rounds_inputs", False) for part in parts)
    if target.device == "cpu" and dtype == torch.bfloat16:  # where GGUF's inputs are rounded too
        rounds |= any(name in KINDS for name in names)
    for tokens in sizes:
        x = ternary(tokens, inputs).to(**on) / 2 if rounds else random_tensor(tokens, inputs, **on)
        if rounds:  # so that each token needs its own scale
            x *= 2.0 ** -(torch.arange(tokens, device=target.device)[:, None] % 3)
        real = slice(max(1, tokens - 1))
        x[real.stop :] = torch.nan
        found = target.ops.quantized_linear(x, weight, gated)
        expected = F.linear(x.float(), matrix, None if bias is None else bias.float())
        expected = Ops.silu_and_mul(expected) if gated else expected
        assert (found.dtype, found.shape) == (dtype, expected.shape)
        assert worst_error(found[real], expected[real]) < precision(dtype), tokens
        assert found[real.stop :].isnan().all()


@pytest.fixture
def half(target):
    return torch.float16 if target.interpreted else torch.bfloat16


@pytest.mark.parametrize("name", MAKERS)
def test_every_layout(target, half, name):
    sizes = (1, 3 if target.interpreted else 70)
    check_linear(target, half, [name], 8 if target.interpreted else 80, 256, sizes)


@pytest.mark.parametrize(
    ("names", "outputs", "inputs", "gated"),
    [
        (["awq", "awq"], 21, 200, True),  # joined
        (["gptq", "gptq"], 21, 96, True),  # in different orders
        (["fp8 blocks", "mxfp4", "int4 rows"], 5, 170, False),
    ],
)
def test_parts_and_odd_sizes(target, dtype, names, outputs, inputs, gated):
    check_linear(target, dtype, names, outputs, inputs, (1, 9), gated)


@pytest.mark.parametrize(
    ("name", "outputs", "inputs", "tokens"),
    [
        ("awq", 8, 8320, 1),  # several steps, of which the last is short
        ("int8 zeros", 8, 2080, 1),
        ("awq", 132, 1152, 5),  # split
        ("int8", 64, 1056, 5),
        ("Q4_K", 128, 256, 130),  # several tiles of tokens
        ("int8 groups", 128, 288, 40),
        ("nvfp4", 40, 272, 650),  # unpacked
    ],
)
def test_long_rows_and_many_tokens(target, half, monkeypatch, name, outputs, inputs, tokens):
    if target.pads:
        monkeypatch.setattr("headrace.platforms.gpu.quantized.unpacking.SCRATCH", 20 * inputs)
        monkeypatch.setattr("headrace.platforms.gpu.quantized.packing.REPACKED", 30 * inputs)
    check_linear(target, half, [name], outputs, inputs, [tokens], gated=tokens != 650)


@pytest.mark.parametrize("name", ["fp8", "fp8 blocks", "int8"])
def test_rounded_inputs_lose_what_their_type_must(target, half, name):
    layout = LAYOUTS[name]((64, 512), 1, target.device)
    x = random_tensor(20, 512, device=target.device)
    x = (x * torch.logspace(-3, 2, 20, device=target.device)[:, None]).to(half)
    x[0] = 0
    weight = target.ops.pack_quantized(QuantizedWeight([layout]), half)
    found = target.ops.quantized_linear(x, weight)
    matrix, groups = layout.dequantize().T, x.float().view(20, -1, layout.group)
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (127 if name == "int8" else 448)
    codes = (groups / steps).round() if name == "int8" else (groups / steps).to(layout.codes.dtype)
    exact, ideal = x.float() @ matrix, (codes.float() * steps).flatten(1) @ matrix
    assert worst_error(found, exact) < 1.15 * worst_error(ideal, exact)


def test_no_tokens(target, half):
    layout = LAYOUTS["awq"]((8, 128), 0, target.device)
    weight = target.ops.pack_quantized(QuantizedWeight([layout]), half)
    x = torch.zeros(0, 128, dtype=half, device=target.device)
    assert target.ops.quantized_linear(x, weight, True).shape == (0, 4)


def test_a_group_that_the_kernels_cannot_take_is_refused(target, half):
    if not target.pads:
        pytest.skip("the CPU takes any")
    layout = random_scaled("int4", (8, 60), 0, target.device, group=12)
    with pytest.raises(StartupError, match="multiple of 8, and this model's is 12"):
        target.ops.pack_quantized(QuantizedWeight([layout]), half)


def check_experts(target, dtype, names, count, top_k, hidden, inner, sizes, biased):
    """One expert does not exist, and the last token is padding."""
    on = {"dtype": dtype, "device": target.device}
    shapes = (count, inner, hidden), (count, inner, hidden), (count, hidden, inner)
    stacks = [MAKERS[n](shapes[i], i, target.device) for i, n in enumerate(names)]
    biases = [random_tensor(count, n, seed=5, **on) / 2 for n in (2 * inner, hidden)]
    biases, gating = (biases, CLAMPED) if biased else ([None, None], SILU)
    packed = target.ops.pack_quantized_experts(QuantizedExperts(*stacks, *biases, gating), dtype)
    gate, up, down = (stack.dequantize() for stack in stacks)
    biases = [bias if bias is None else bias.float() for bias in biases]
    exact = ExpertWeights(torch.cat([gate, up], 1), down, *biases, gating)
    limit = 1.5 * precision(dtype)  # both layers round their weights
    if getattr(stacks[0], "rounds_inputs", False):
        limit += 2 * ROUNDING[stacks[0].element]
    for tokens in sizes:
        x, shared = random_tensor(2, tokens, hidden, **on)
        logits = random_tensor(tokens, count + 1, seed=1, device=target.device)
        logits[0, count] += 9
        shares, experts = (logits / 9).softmax(-1).topk(top_k)
        routes, shared = Routes(experts.int(), shares), None if biased else shared / 64
        real = slice(max(1, tokens - 1))
        x[real.stop :] = torch.nan
        found = target.ops.run_quantized_experts(x, routes, packed, shared)
        expected = Ops.run_experts(x.float(), routes, exact, shared)
        assert found.dtype == dtype
        assert worst_error(found[real], expected[real]) < limit, tokens


@pytest.mark.parametrize(
    ("names", "biased"),
    [(["mxfp4"] * 3, True), (["gptq", "Q5_0", "gptq"], False), (["int8 groups"] * 3, False)],
)
def test_experts(target, half, names, biased):
    hidden, inner, sizes = (
        (32, 32, (1, 6) if biased else (6,)) if target.interpreted else (160, 96, (1, 6, 900))
    )
    check_experts(target, half, names, 2, 2, hidden, inner, sizes, biased)


@pytest.mark.parametrize("name", ["fp8 blocks", "gptq", "nvfp4", "Q4_K"])
def test_rows(target, half, name):
    layout = LAYOUTS[name]((30, 256), 0, target.device)
    ids = torch.tensor([29, 0, 4, 4], dtype=torch.int32, device=target.device)
    found = target.ops.quantized_rows(layout, ids, half)
    assert torch.equal(found, layout.dequantize()[ids].to(half))


def test_fp4_codes_have_the_values_of_e2m1():
    codes = torch.arange(16, dtype=torch.uint8)[:, None]
    values = Scaled("fp4", codes, torch.ones(16, 1), 2).dequantize()[:, 0].tolist()
    assert values == [*FP4_VALUES, *(-value for value in FP4_VALUES)]


def test_the_reference_unpacks_a_little_at_a_time(monkeypatch):
    layout, sizes = LAYOUTS["gptq"]((100, 64)), []
    expected, dequantize = ternary(3, 64) @ layout.dequantize().T, type(layout).dequantize
    monkeypatch.setattr(quantized, "UNPACKED", 30 * 64)
    monkeypatch.setattr(
        type(layout), "dequantize", lambda part: sizes.append(part.shape[0]) or dequantize(part)
    )
    found = Ops.quantized_linear(ternary(3, 64), QuantizedWeight([layout]))
    torch.testing.assert_close(found, expected)
    assert sizes == [30, 30, 30, 10]


@pytest.fixture
def on_gpu(target):
    if target.device == "cpu":
        pytest.skip("too slow here")
    return target


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["awq", "fp8"])
def test_llama_8b_at_full_size(on_gpu, name):
    sizes = (1, 16, 40, 256, 4096)
    check_linear(on_gpu, torch.bfloat16, [name] * 2, 14336, 4096, sizes, True, False)
    check_linear(on_gpu, torch.bfloat16, [name], 4096, 14336, sizes, False, False)


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
def test_gated_fp8_that_fills_the_device(on_gpu, biased, monkeypatch):
    """Hopper fuses it if there is no bias. Neither tokens nor inputs come to whole tiles."""
    from headrace.platforms.hopper import ops as hopper

    tuned = isinstance(on_gpu.ops, hopper.HopperOps) and hopper.GLUON_VERIFIED
    if tuned and not biased:
        monkeypatch.delattr(torch, "_scaled_mm")
    check_linear(on_gpu, torch.bfloat16, ["fp8"] * 2, 51 * 128, 672, (390, 700), True, biased)


@pytest.mark.gpu
def test_gpt_oss_at_full_size(on_gpu):
    check_experts(on_gpu, torch.bfloat16, ["mxfp4"] * 3, 32, 4, 2880, 2880, (1, 16, 4096), True)
