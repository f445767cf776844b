"""The integer path for one token. Where there is no GPU, its one instruction is emulated."""

import numpy as np
import pytest
import torch

from headrace.ops.quantized import QuantizedWeight
from tests.ops.cases import random_tensor
from tests.ops.test_quantized import MAKERS, check_linear, precision, worst_error


@pytest.fixture
def half(target, monkeypatch):
    if not (target.interpreted or target.device == "cuda"):
        pytest.skip("a GPU kernel")
    if not target.interpreted:
        return torch.bfloat16
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def dot_halves(pairs, codes, total, half):
        inputs = np.ascontiguousarray(pairs.handle.data)[..., None].view(np.int16)
        weights = np.ascontiguousarray(codes.handle.data)[..., None].view(np.uint8)
        weights = weights[..., :2] if half == "lo" else weights[..., 2:]
        sums = total.handle.data + (inputs.astype(np.int32) * weights).sum(-1, dtype=np.int32)
        return tl.tensor(TensorHandle(sums, tl.int32), total.type)

    monkeypatch.setattr("headrace.platforms.gpu.quantized.fixed.dot_halves", dot_halves)
    monkeypatch.setattr(
        "headrace.platforms.gpu.quantized.tiling.reaches", lambda device, chip: chip == (6, 1)
    )
    return torch.float16


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("awq", 200), ("awq", 8320), ("gptq", 96), ("Q4_K", 256), ("int4 rows", 170)],
)
def test_layouts(target, half, name, inputs):
    check_linear(target, half, [name], 8, inputs, [1], gated=True)


@pytest.mark.parametrize("name", ["awq", "int4", "Q4_K"])
def test_outliers_zeros_and_faults(target, half, name):
    layout = MAKERS[name]((8, 512), 1, target.device)
    weight = target.ops.pack_quantized(QuantizedWeight([layout]), half)
    x = random_tensor(1, 512, device=target.device).to(half)
    x[0, 5], x[0, 64:96] = 3000, 0
    found = target.ops.quantized_linear(x, weight)
    assert worst_error(found, x.float() @ layout.dequantize().T) < precision(half)
    x[0, 200] = torch.nan
    assert target.ops.quantized_linear(x, weight).isnan().all()
