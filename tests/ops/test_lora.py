"""The ops that LoRA adds, against their references."""

import pytest
import torch

from headrace.diagnostics import lora
from headrace.diagnostics.cases import random_tensor
from headrace.diagnostics.subject import REFERENCE, Subject, compare


@pytest.mark.parametrize("name", lora.CHECKS)
def test_conformance(target, dtype, name):
    if target.interpreted and dtype != torch.float32:
        pytest.skip("slow, and the interpreter runs the same code in every type")
    found = lora.CHECKS[name](Subject(target.ops, target.device, dtype), dtype)
    for part, expected in lora.CHECKS[name](REFERENCE, dtype).items():
        compare(part, found[part], expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("inputs", "widths"), [(4096, [4096, 1024, 1024]), (4096, [14336] * 2), (14336, [4096])]
)
def test_at_full_size_a_row_is_the_same_in_any_batch(target, inputs, widths):
    if target.device == "cpu":
        pytest.skip("for the GPU's kernels")
    made, ranks = torch.bfloat16, [[rank] * len(widths) for rank in (16, 8, 64, 0)]
    groups = (torch.arange(300) * 7 % 5 - 1).int()
    x, y = random_tensor(300, inputs).to(made), random_tensor(300, sum(widths), seed=1).to(made)

    def run(on, *batches):
        weights = lora.random_lora(on, made, inputs, widths, ranks)
        for rows in batches:
            plan = on.ops.plan_lora(on.place(groups[rows]), len(ranks))
            yield on.ops.add_lora(on.cast(y[rows]), on.cast(x[rows]), plan, weights)

    whole, one = run(Subject(target.ops, target.device, made), slice(None), slice(298, 299))
    compare("the sum", whole, *run(REFERENCE, slice(None)), made)
    assert whole[298].equal(one[0]) and not one[0].cpu().equal(y[298])
