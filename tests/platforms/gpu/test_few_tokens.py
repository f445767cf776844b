"""Hopper's linear layers at each count of tokens where another kernel or tile takes over."""

import pytest
import torch

from headrace.ops.contracts import Ops
from headrace.ops.matmul import LinearWeight
from tests.ops.cases import random_tensor

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def hopper():
    from headrace.platforms.hopper import ops

    if torch.cuda.get_device_capability() != (9, 0) or not ops.GLUON_VERIFIED:
        pytest.skip("needs Hopper's Gluon kernels")
    return ops


def check(project, counts, rows, inputs, dtype, biased):
    made = {"dtype": dtype, "device": "cuda"}
    matrix = random_tensor(rows, inputs, seed=1, **made) * inputs**-0.5
    bias = random_tensor(rows, seed=2, **made) if biased else None
    exact = LinearWeight(matrix.float(), bias.float() if biased else None)
    step = 2 * torch.finfo(dtype).eps
    for tokens in counts:
        x = random_tensor(tokens, inputs, **made)
        for gated, reference in enumerate((Ops.linear, Ops.gated_linear)):
            found = project(x, LinearWeight(matrix, bias), bool(gated)).float()
            torch.testing.assert_close(found, reference(x.float(), exact), rtol=step, atol=step)


@pytest.mark.parametrize("tokens", [8, 16])
@pytest.mark.parametrize(
    ("rows", "inputs", "dtype", "biased"),
    [(202, 72, torch.float16, True), (7000, 4400, torch.bfloat16, False)],
)
def test_strips(hopper, tokens, rows, inputs, dtype, biased):
    from headrace.platforms.hopper.tiles import Strip

    def project(x, weight, gated):
        return hopper.strip.linear(x, weight, gated, Strip(tokens, 8, 64, 2, 8, 96))

    check(project, (1, tokens - 3, tokens), rows, inputs, dtype, biased)


def test_a_large_matrix(hopper):
    def project(x, weight, gated):
        return (hopper.gated_linear if gated else hopper.linear)(x, weight)

    check(project, (2, 8, 9, 16, 17, 33, 65, 128), 4096, 4096, torch.bfloat16, False)
