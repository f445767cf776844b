"""The C kernel for quantized weights, at each vector width."""

import pytest
import torch

from headrace.diagnostics.quantized import BLOCK_SCALES
from headrace.ops.layouts import Scaled
from headrace.ops.quantized import QuantizedWeight
from tests.ops.cases import random_tensor
from tests.ops.conftest import Target
from tests.ops.test_quantized import MAKERS, check_linear

ONE_OF_EACH_KIND = ["awq", "Q4_K", "Q6_K", "Q5_1", "Q8_0", "fp8 blocks"]


def worst(found, expected):
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("variant", ["4 lanes", "16 lanes", "avx2"])
def test_other_vector_widths(c_ops, build_as, variant):
    build_as(variant)
    check_linear(Target(c_ops, "cpu"), torch.bfloat16, ONE_OF_EACH_KIND, 37, 256, (1, 70))


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_rounded_inputs_of_any_size_and_in_many_blocks(c_ops, name):
    layout = MAKERS[name]((40, 2048), 1)
    x = (random_tensor(150, 2048) * torch.logspace(-20, 20, 150)[:, None]).bfloat16()
    x[:, 256:300] = 0
    weight = c_ops.pack_quantized(QuantizedWeight([layout]), x.dtype)
    spans = x.float().view(150, -1, 16 if name == "Q6_K" else 32)
    largest = spans.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    rounded = ((spans.double() * (127 / largest)).round() * (largest / 127)).flatten(1)
    found, matrix = c_ops.quantized_linear(x, weight).double(), layout.dequantize().double().T
    # A CPU without the instructions does not round. Either way, only the output's rounding is left.
    errors = [worst(found, inputs @ matrix) for inputs in (rounded, x.double())]
    assert min(errors) < 2**-8
    x[3, 7], x[5, 2047] = torch.inf, torch.nan
    spoiled = ~c_ops.quantized_linear(x, weight).isfinite()
    assert spoiled[[3, 5]].all() and spoiled.any(dim=1).sum() == 2


@pytest.mark.parametrize("variant", [None, "avx2"])
@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q6_K", "Q8_0"])
def test_the_largest_codes_and_inputs_overflow_no_sum(c_ops, build_as, name, variant):
    if variant:
        build_as(variant)
    layout, (first, count, _) = MAKERS[name]((8, 256)), BLOCK_SCALES[name]
    layout.data[..., :first] = 255
    layout.data[..., first + 2 * count :] = 127 if name == "Q8_0" else 255
    weight = c_ops.pack_quantized(QuantizedWeight([layout]), torch.bfloat16)
    signs = torch.tensor([[1.0], [-1.0], [1.0], [-1.0], [1.0]])
    for x in (signs.expand(5, 256), signs[:1].expand(1, 256)):
        found = c_ops.quantized_linear(x.bfloat16(), weight).float()
        assert worst(found, x @ layout.dequantize().T) < 2**-8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_row_is_the_same_in_any_batch(c_ops, threads, name, dtype):
    weight = c_ops.pack_quantized(QuantizedWeight([MAKERS[name]((70, 512))]), dtype)
    x = random_tensor(67, 512, dtype=dtype)
    alone = torch.cat([c_ops.quantized_linear(row, weight) for row in x.split(1)])
    threads(3)
    assert torch.equal(c_ops.quantized_linear(x, weight), alone)


def test_inputs_are_not_rounded_for_a_layout_that_does_not_ask(c_ops):
    weight = c_ops.pack_quantized(QuantizedWeight([MAKERS["awq"]((8, 128))]), torch.bfloat16)
    x = torch.zeros(2, 128, dtype=torch.bfloat16)
    x[:, 0], x[1, 1:32] = 1, 2**-9  # which 8 bits would round to zero
    plain, nudged = c_ops.quantized_linear(x, weight)
    assert not torch.equal(plain, nudged)


def test_every_fp8_code_and_float16_scale_is_read_exactly(c_ops):
    scales = torch.arange(1 << 16).short().view(torch.float16)
    scales = scales[scales.isfinite()][:, None]
    codes = torch.arange(len(scales)).to(torch.uint8)
    codes = codes.masked_fill(codes % 128 == 127, 0)[:, None].view(torch.float8_e4m3fn)
    layout = Scaled("fp8", codes, scales, 1)
    weight = c_ops.pack_quantized(QuantizedWeight([layout]), torch.float32)
    assert torch.equal(c_ops.quantized_linear(torch.ones(1, 1), weight), layout.dequantize().T)
