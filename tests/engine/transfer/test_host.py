"""Prefixes that come back from host memory, for each kind of cache, against transformers."""

import pytest
import torch

from headrace.errors import StartupError
from headrace.runner import blocks
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import Reference, assert_matches, run, start_engine
from tests.models.adapter.tiny import Original, miniature, prompts, save

SLIDING, FULL = "sliding_attention", "full_attention"
SETTINGS = {"dtype": "float32", "max_model_len": 200, "kv_offloading_size": 0.03}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@torch.inference_mode()
def wipe(engine):
    """Evict all from the device, and leave nothing there that would pass for what was."""
    for pool in (engine.scheduler._cache.pool, engine.scheduler._cache.states):
        pool.release(pool.take(pool.available))
    for layer in engine._runner._model.attention_layers():
        for half in layer.cache:
            half.fill_(3)
    for _, saved in engine._runner._recurrent:
        saved.fill_(3)
    engine._runner.blocks.platform.download([])()  # copies do not queue behind this


def check(engine, reference, requests):
    run(engine, requests, 2)
    wipe(engine)
    answers = run(engine, requests, 4, logprobs=3)
    for answer in answers:
        assert_matches(answer, reference)
        assert answer.cached_tokens == (len(answer.prompt) - 1) // 16 * 16
    assert engine.load.traffic.tokens == sum(answer.cached_tokens for answer in answers)
    assert engine.load.pages_in_use == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kinds", [[FULL] * 2, [SLIDING] * 3 + [FULL] * 2], ids=["full", "window"])
def test_a_native_model_resumes_from_host_memory(tmp_path, monkeypatch, kinds, device):
    monkeypatch.setattr(blocks, "RUN_BYTES", 60_000)  # so that a prefix takes several runs
    write_checkpoint(
        tmp_path, "qwen2", num_hidden_layers=len(kinds), layer_types=kinds,
        use_sliding_window=True, sliding_window=11,
    )  # fmt: skip
    engine = start_engine(tmp_path, device=device, **SETTINGS)
    check(engine, Reference(tmp_path), random_prompts(150, 40, 97))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4_text", "qwen3_next", "mamba2"])
def test_latent_pages_and_saved_states_come_back_too(tmp_path, model_type, device):
    original = miniature(model_type, max_position_embeddings=256)
    save(original, tmp_path)
    engine = start_engine(tmp_path, device=device, **SETTINGS)
    check(engine, Original(type(original), tmp_path), prompts(100, 40))


def test_a_draft_models_pages_come_back_with_the_targets(llama):
    drafts = {"model": str(llama), "num_speculative_tokens": 2, "self_tuning": False}
    engine = start_engine(llama, speculative_config=drafts, **SETTINGS)
    for _ in range(2):
        (answer,) = run(engine, random_prompts(100), 10, logprobs=1)
        assert_matches(answer, Reference(llama))
        wipe(engine)
        for layer in engine._runner._finisher._drafter.attention_layers():
            layer.cache.keys.data.fill_(3)
    assert answer.cached_tokens == 96
    assert engine.load.acceptance.drafted == sum(engine.load.acceptance.accepted) > 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(llama):
    page = 2 * 2 * 2 * 32 * 16 * 4
    engine = start_engine(llama, **SETTINGS | {"kv_offloading_size": 15 * page / 2**30})
    first, second, third = random_prompts(97, 97, 97)
    for prompt in (first, second, first, third):
        run(engine, [prompt], 1)
    wipe(engine)
    answers = run(engine, [first, second, third], 1, logprobs=1)
    assert [answer.cached_tokens for answer in answers] == [96, 48, 96]
    wipe(engine)
    assert run(engine, [third], 1, cache_salt="other")[0].cached_tokens == 0
    for answer in answers:
        assert_matches(answer, Reference(llama))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_offloading_size": 2**20}, "asks for .* of host memory"),
    ],
)
def test_what_cannot_work_is_refused_by_name(llama, settings, words):
    with pytest.raises(StartupError, match=f"kv_offloading_size {words}"):
        start_engine(llama, **SETTINGS | settings)
