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


def check(hopper, counts, rows, inputs, dtype, biased):
    made = {"dtype": dtype, "device": "cuda"}
    matrix = random_tensor(rows, inputs, seed=1, **made) * inputs**-0.5
    bias = random_tensor(rows, seed=2, **made) if biased else None
    exact = LinearWeight(matrix.float(), bias.float() if biased else None)
    step = 2 * torch.finfo(dtype).eps
    for tokens in counts:
        x = random_tensor(tokens, inputs, **made)
        for name in ("linear", "gated_linear"):
            found = getattr(hopper, name)(x, LinearWeight(matrix, bias)).float()
            expected = getattr(Ops, name)(x.float(), exact)
            torch.testing.assert_close(found, expected, rtol=step, atol=step)


@pytest.mark.parametrize(
    ("rows", "inputs", "dtype", "biased"),
    [(202, 72, torch.float16, True), (7000, 4400, torch.bfloat16, False)],
)
def test_matrices_that_do_not_fill_their_tiles(hopper, rows, inputs, dtype, biased):
    check(hopper, (1, 5, 8, 13, 16), rows, inputs, dtype, biased)


def test_a_large_matrix(hopper):
    check(hopper, (2, 8, 9, 16, 17, 33, 65, 128), 4096, 4096, torch.bfloat16, False)
