"""Recurrent state forgets rejected drafts, and keeps accepted ones."""

import pytest
import torch

from headrace.errors import StartupError
from headrace.models.adapter import load
from headrace.platforms.cpu.platform import CpuPlatform
from headrace.protocol.request import Sampling
from tests.matching import TOLERANCE, run
from tests.models.adapter.test_recurrent import DEVICES, lasting
from tests.models.adapter.tiny import Original, prompts, save, start_rewired
from tests.models.lora.adapters import Tuned
from tests.models.lora.mixing import adapter_in, run_mixed

NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3, "self_tuning": False}
ASKS = {"sampling": Sampling(temperature=1, seed=2, allowed_token_ids=[11, 12]), "logprobs": 0}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["mamba", "mamba2", "qwen3_5_text", "lfm2"])
def test_logprobs_match_transformers_under_drafts(family, device, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "recorded_route", lambda definition: "packed")
    monkeypatch.setattr(CpuPlatform, "records_graphs", family == "mamba2")  # padded, as on a GPU
    original = lasting(family)
    settings = {"speculative_config": NGRAM, "async_scheduling": family != "mamba"}
    engine = start_rewired(save(original, tmp_path), device=device, **settings)
    answers = run(engine, prompts(9, 2), 24, **ASKS)
    answers += run(engine, [answers[0].prompt + answers[0].tokens], 4, **ASKS)
    assert answers[-1].cached_tokens >= 8
    acceptance = engine.load.acceptance
    assert 0 < sum(acceptance.accepted) < acceptance.drafted

    reference = Original(type(original), tmp_path)
    for answer in answers:
        assert_logprobs_match(answer, reference)


def test_accepted_tokens_keep_their_adapter_or_the_engine_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "recorded_route", lambda definition: "packed")
    base = save(lasting("mamba"), tmp_path / "base")
    settings = {"speculative_config": NGRAM, "enable_lora": True, "device": "cpu"}
    with pytest.raises(StartupError, match=r"x_proj\. .* set lora_target_modules"):
        start_rewired(base, **settings)

    tuned = Tuned(base, tmp_path / "tuned", r=4, target_modules=["in_proj"])
    engine = start_rewired(base, lora_target_modules=("in_proj",), **settings)
    (answer,) = run_mixed(engine, [(*prompts(9), adapter_in(tuned.folder))], 24, **ASKS)
    assert sum(engine.load.acceptance.accepted) > 0
    assert_logprobs_match(answer, tuned)


def assert_logprobs_match(answer, reference):
    expected = reference.logprobs(answer)[len(answer.prompt) - 1 :]
    expected = expected[range(len(answer.tokens)), answer.tokens]
    found = torch.tensor([score.logprob for score in answer.scores])
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)
