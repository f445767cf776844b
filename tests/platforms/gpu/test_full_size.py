"""Whole models on the GPU against transformers: full-size random ones, and a real one.

HEADRACE_TEST_MODEL names a folder to take in place of the real model, on a machine with no network.
"""

import gc
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.utils.parametrize import register_parametrization

from headrace.models.files import METADATA, fetch
from tests.matching import assert_matches, run, start_engine

pytestmark = pytest.mark.gpu

SHAPES = Path(__file__).parents[3] / "benchmarks" / "shapes"
NEEDS_MEMORY = {"qwen3-0.6b": 20 << 30, "llama-3.1-8b": 30 << 30, "qwen3-30b-a3b": 30 << 30}
CUT = {"qwen3-30b-a3b": {"num_hidden_layers": 4}}
LENGTHS = (1, 3000, 17, 700, 128, 333)
NEW_TOKENS, COMPARED = 16, 200
SETTINGS = {
    "block_size": None,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 2 << 30,
}

PATHS = {
    "tuned": {},
    "portable": {"kernels": "portable"},
    "rewired": {"kernels": "portable", "model_impl": "transformers"},
}


class Widen(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


class Reference:
    """transformers' model, on the GPU, in the checkpoint's bfloat16."""

    def __init__(self, folder):
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(folder, dtype="bfloat16").cuda()

    def widen(self):
        """Compute in float32 from now on. A weight is widened only while it is in use."""
        for module in list(self.model.modules()):
            for name, _ in list(module.named_parameters(recurse=False)):
                register_parametrization(module, name, Widen(), unsafe=True)
        return self

    @torch.inference_mode()
    def logprobs(self, answer):
        tokens = torch.tensor([answer.prompt + answer.tokens[:-1]]).cuda()
        return self.model(tokens, use_cache=False).logits[0].float().log_softmax(-1).cpu()

    @torch.inference_mode()
    def reported(self, answers):
        """Its logprobs of the tokens that the answers report at each generated position."""
        rows = []
        for answer in answers:
            tokens = torch.tensor([answer.prompt + answer.tokens[:-1]]).cuda()
            logits = self.model(tokens, use_cache=False, logits_to_keep=len(answer.tokens)).logits
            ids = torch.tensor([score.top_ids for score in answer.scores]).cuda()
            rows.append(logits[0].float().log_softmax(-1).gather(1, ids).cpu())
        return torch.cat(rows)


def write_random(shape, folder):
    config = transformers.AutoConfig.from_pretrained(SHAPES / shape, **CUT.get(shape, {}))
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.normal_(1, 0.25)
            else:
                weight.normal_(0, 0.1 if "embed_tokens" in name else weight.shape[-1] ** -0.5)
    model.save_pretrained(folder, max_shard_size="4GB")


@pytest.fixture(scope="module", params=[*NEEDS_MEMORY, pytest.param("real", marks=pytest.mark.hub)])
def folder(request, tmp_path_factory):
    if request.param == "real":
        source = os.environ.get("HEADRACE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
        yield fetch(source, [*METADATA, "model.safetensors"])
        return
    if torch.cuda.mem_get_info()[1] < NEEDS_MEMORY[request.param]:
        pytest.skip("too large for this GPU")
    written = tmp_path_factory.mktemp(request.param)
    write_random(request.param, written)
    yield written
    shutil.rmtree(written)


def answers_of(folder, logprobs, **settings):
    """Batched and chunked; then one alone, after a prefix hit, on the one-token kernels."""
    gc.collect()
    engine = start_engine(folder, max_model_len=4096, max_logprobs=COMPARED, **SETTINGS | settings)
    source = random.Random(0)
    prompts = [source.choices(range(100, 10_000), k=length) for length in LENGTHS]
    answers = run(engine, prompts, NEW_TOKENS, logprobs=logprobs)
    (alone,) = run(engine, [prompts[3] + prompts[2]], 3 * NEW_TOKENS, logprobs=logprobs)
    assert alone.cached_tokens == 700 - 700 % engine.capacity.page_size
    return [*answers, alone]


@pytest.mark.parametrize("names", [("tuned", "portable"), ("rewired",)], ids=["native", "rewired"])
def test_bfloat16_error_is_near_that_of_transformers(folder, names):
    paths = {name: answers_of(folder, COMPARED, dtype="bfloat16", **PATHS[name]) for name in names}
    ratios = {name: [] for name in names}
    gc.collect()
    parts = [(name, part) for name, each in paths.items() for part in (each[:-1], each[-1:])]
    reference = Reference(folder)
    rounded = [reference.reported(part) for _, part in parts]
    reference.widen()
    for (name, part), peer in zip(parts, rounded, strict=True):
        truth = reference.reported(part)
        found = torch.tensor([score.top_logprobs for answer in part for score in answer.scores])
        ours, theirs = ((x - truth).square().mean().sqrt() for x in (found, peer))
        print(f"{folder.name} {name}: our error {ours:.4f}, transformers' {theirs:.4f}")
        ratios[name].append(ours / theirs)
    assert all(0 < ratio <= 1.5 for each in ratios.values() for ratio in each)
    if "tuned" in ratios:  # the paths write different tokens, so their errors differ by chance
        assert sum(ratios["tuned"]) <= 1.25 * sum(ratios["portable"])


def test_float32_matches(folder):
    if folder.name.startswith(("llama", "qwen3-30b")):
        pytest.skip("the smallest shape covers float32")
    answers, reference = answers_of(folder, 5, dtype="float32"), Reference(folder).widen()
    for answer in answers:
        assert_matches(answer, reference)
