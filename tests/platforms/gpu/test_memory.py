"""The memory plan, and the errors of a GPU that cannot run the model."""

import gc
import random
from pathlib import Path

import pytest
import torch

from headrace import LLM, SamplingParams, StartupError
from headrace.platforms.gpu.platform import check_toolchain

SHAPE = Path(__file__).parents[3] / "benchmarks" / "shapes" / "qwen3-0.6b"
DUMMY = {"load_format": "dummy", "skip_tokenizer_init": True}
GIB = 1 << 30


def test_a_missing_compiler_is_named(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(StartupError, match="needs a C compiler, and no-such-cc was not found"):
        check_toolchain()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(StartupError, match="finds no GPU"):
        LLM(SHAPE, device="gpu", **DUMMY)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def share(size):
    return size / torch.cuda.mem_get_info()[1]


@pytest.mark.gpu
def test_the_hardest_requests_stay_within_the_allowance_and_closing_frees_it():
    before, allowance, source = free_memory(), 6 * GIB, random.Random(0)
    hard = SamplingParams(
        max_tokens=40, logprobs=20, prompt_logprobs=20, repetition_penalty=1.1, min_tokens=5,
        top_k=50, top_p=0.9, ignore_eos=True, logit_bias={7: 1},
    )  # fmt: skip
    lengths = [9000, *[3] * 600, *[source.randrange(1, 900) for _ in range(40)]]
    prompts = [source.choices(range(10_000), k=length) for length in lengths]
    with LLM(SHAPE, gpu_memory_utilization=share(allowance), **DUMMY) as llm:
        outputs = llm.generate(prompts, hard, use_tqdm=False)
        assert 0.6 * allowance < before - free_memory() <= allowance
    assert [len(output.prompt_logprobs) for output in outputs] == lengths
    assert all(len(output.outputs[0].token_ids) == 40 for output in outputs)
    assert before - free_memory() < GIB // 16


@pytest.mark.gpu
def test_ever_larger_batches_take_no_more_memory():
    params = SamplingParams(max_tokens=4, repetition_penalty=1.1, ignore_eos=True)
    with LLM(SHAPE, gpu_memory_utilization=share(8 * GIB), max_model_len=512, **DUMMY) as llm:
        llm.generate([[5]], params, use_tqdm=False)
        before = free_memory()
        for rows in range(64, 513, 64):
            llm.generate([[5]] * rows, params, use_tqdm=False)
        assert before - free_memory() < GIB // 16


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("allowance", "message"),
    [(GIB, "The weights need 1.19GB"), (5 * GIB, "needs 4.70GB of KV cache")],
)
def test_what_does_not_fit_is_refused(allowance, message):
    with pytest.raises(StartupError, match=message):
        LLM(SHAPE, gpu_memory_utilization=share(allowance), max_model_len=40_960, **DUMMY)
