"""Drafts change no answer, whatever a request asks for and whatever the scheduler does to it."""

from collections import Counter
from functools import partial

import pytest
import torch

from headrace.errors import StartupError
from headrace.platforms.cpu.platform import CpuPlatform
from headrace.protocol.request import Request, Sampling
from headrace.runner.speculation import prepare
from headrace.runner.speculation.drafter import Drafter
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import Reference, assert_matches, run, start_engine

FEW = [11, 12, 13]  # an answer of these alone repeats itself, so drafts are often right
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3, "self_tuning": False}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 10, "self_tuning": False}
TIGHT = {
    "dtype": "float32",
    "block_size": 4,
    "max_model_len": 64,
    "max_num_batched_tokens": 24,
}
PAGE_BYTES = 4 * 2 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, heads, width, float32
WARM = partial(Sampling, temperature=0.8, seed=5)
ASKS = {
    "greedy": {},
    "filters": {"sampling": WARM(top_k=4, top_p=0.9, min_p=0.05, allowed_token_ids=[*FEW, 14, 15])},
    "penalties": {
        "sampling": WARM(
            repetition_penalty=1.3,
            presence_penalty=0.5,
            frequency_penalty=0.4,
            allowed_token_ids=FEW,
        )
    },
    "bans": {"sampling": WARM(allowed_token_ids=FEW, banned_runs=[[11, 11], [12, 13, 12]])},
    "a bias and a stop": {
        "sampling": WARM(logit_bias={11: 7.0, 12: 7.0, 13: 6.0}),
        "stop_token_ids": frozenset([13]),
        "min_tokens": 13,
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(folder):
    return start_engine(folder, **TIGHT)


def rounded(folder):
    """The target itself in four bits: a drafter that is right most of the time."""
    return {"model": str(folder), "quantization": "int4", "self_tuning": False}


@pytest.fixture(
    scope="module",
    params=[("ngram", False), ("suffix", True), ("model", True)],
    ids=str,
)
def engine(request, folder):
    method, overlap = request.param
    config = {"ngram": NGRAM, "suffix": SUFFIX, "model": rounded(folder)}[method]
    memory = 26 * PAGE_BYTES * (2 if method == "model" else 1)
    return start_engine(
        folder,
        speculative_config=config,
        async_scheduling=overlap,
        kv_cache_memory_bytes=memory,
        **TIGHT,
    )


@pytest.mark.parametrize("ask", ASKS)
def test_answers_and_logprobs_are_those_of_plain_steps(engine, plain, ask):
    prompts, before = random_prompts(30, 3, 17, 9, 1), engine.load
    expected = run(plain, prompts, 25, logprobs=2, **ASKS[ask])
    for _ in range(2):  # the second finds pages, and earlier answers, that drafts have made
        answers = run(engine, prompts, 25, logprobs=2, **ASKS[ask])
        for answer, wanted in zip(answers, expected, strict=True):
            assert (answer.tokens, answer.finish) == (wanted.tokens, wanted.finish)
            logprobs = [[score.logprob for score in x.scores] for x in (answer, wanted)]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
    load = engine.load
    accepted = sum(load.acceptance.accepted) - sum(before.acceptance.accepted)
    assert 0 < accepted < load.acceptance.drafted - before.acceptance.drafted
    assert load.preemptions > 0
    assert load.pages_in_use == 0


def test_an_answer_may_fill_the_context_and_its_pages_serve_the_next_turn(engine, folder):
    reference, (prompt,) = Reference(folder), random_prompts(5, seed=3)
    (answer,) = run(engine, [prompt], 59, logprobs=1)
    (turn,) = run(engine, [prompt + answer.tokens[:-2]], 2, logprobs=1)
    assert turn.cached_tokens == 60
    for each in (answer, turn, *run(engine, [prompt], 59, logprobs=1)):
        assert_matches(each, reference)


def test_a_drafter_that_shares_the_noise_is_always_right_about_itself(folder):
    config = {"model": str(folder), "num_speculative_tokens": 4, "self_tuning": False}
    engine = start_engine(folder, speculative_config=config, **TIGHT)
    run(engine, random_prompts(30, 4), 21, sampling=Sampling(temperature=1.5, top_p=0.9, seed=9))
    acceptance = engine.load.acceptance
    assert sum(acceptance.accepted) == acceptance.drafted >= 30


def test_a_draft_model_catches_up_on_steps_that_had_no_drafts(folder):
    """It is its own target, so any key or value that it lacked would show as a rejection."""
    config = {"model": str(folder), "self_tuning": False, "disable_by_batch_size": 2}
    engine = start_engine(folder, speculative_config=config, **TIGHT | {"max_model_len": 200})
    first, second, third = random_prompts(9, 5, 7)
    engine.add(Request(-1, first, 90))  # has no drafts until the others have gone
    engine.add(Request(-2, second, 70))
    engine.add(Request(-3, third, 30))
    turn = list(third)
    while not engine.idle:
        turn += [token for update in engine.step() if update.id == -3 for token in update.tokens]
    (answer,) = run(engine, [turn], 12)
    assert answer.cached_tokens == 36
    acceptance = engine.load.acceptance
    assert sum(acceptance.accepted) == acceptance.drafted > 20


def test_sampling_keeps_the_distribution_that_transformers_gives(folder):
    """Three tokens out of two, of which the later ones are drafted: eight outcomes."""
    prompt, pair, draws = [11, 12, 12, 11, 11, 12], [11, 12], 480
    limits = {"max_num_seqs": 32, "max_num_batched_tokens": 256, "enable_prefix_caching": False}
    engine = start_engine(folder, speculative_config=NGRAM, dtype="float32", **limits)
    counts = Counter()
    for first in range(0, draws, 32):
        seeded = [WARM(seed=seed, allowed_token_ids=pair) for seed in range(first, first + 32)]
        counts.update(map(tuple, _run_each(engine, prompt, 3, seeded)))
    acceptance = engine.load.acceptance
    assert draws / 8 < sum(acceptance.accepted) < acceptance.drafted - draws / 8

    reference, chi_square = Reference(folder), 0
    for outcome in torch.cartesian_prod(*[torch.arange(2)] * 3):
        answer = [pair[index] for index in outcome]
        logits = reference.logits(prompt + answer)[len(prompt) - 1 : -1, pair]
        expected = draws * (logits / 0.8).softmax(-1)[range(3), outcome].prod().item()
        chi_square += (counts[tuple(answer)] - expected) ** 2 / expected
    assert chi_square < 18.5  # the 99th percentile, with seven degrees of freedom


def _run_each(engine, prompt, max_tokens, samplings):
    answers = [[] for _ in samplings]
    for index, sampling in enumerate(samplings):
        engine.add(Request(index, prompt, max_tokens, sampling))
    while not engine.idle:
        for update in engine.step():
            answers[update.id] += update.tokens
    return answers


def test_windows_give_up_their_pages_under_drafts(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    fields = {"use_sliding_window": True, "sliding_window": 8, "layer_types": kinds}
    folder = write_checkpoint(tmp_path, "qwen3", head_dim=32, **fields)
    settings = TIGHT | {"max_model_len": 200, "async_scheduling": True}
    engine = start_engine(folder, speculative_config=rounded(folder), **settings)
    assert any(group.window for group in engine.capacity.groups)
    for answer in run(engine, random_prompts(50, 7), 100, logprobs=1):
        assert_matches(answer, Reference(folder))
    assert sum(engine.load.acceptance.accepted) > 20


@pytest.mark.parametrize("method", ["suffix", "model"])
def test_padded_graphs_serve_verifying_steps(method, folder, plain, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "records_graphs", True)
    monkeypatch.setattr(CpuPlatform, "run_and_record", lambda _, work: work())
    monkeypatch.setattr(CpuPlatform, "cache_memory", lambda _, rehearse, size: rehearse() or size)
    replayed = []

    def record(platform, work):
        return lambda: replayed.append(*work.args) or work()

    monkeypatch.setattr(CpuPlatform, "record", record)
    config = SUFFIX if method == "suffix" else rounded(folder)
    engine = start_engine(folder, speculative_config=config, device="cpu", **TIGHT)
    prompts = random_prompts(12, 3, 7)
    expected = [answer.tokens for answer in run(plain, prompts, 30)]
    for _ in range(2):
        assert [answer.tokens for answer in run(engine, prompts, 30)] == expected
    assert {shape.longest for shape in replayed} == ({0, 8, 11} if method == "suffix" else {0, 4})


class Watcher(Drafter):
    """Keeps what it is shown of the tokens that stay, and always drafts one token."""

    reads_hidden, tapped_layers = True, (0, 1)

    def attach(self, stage):
        self.table, self.before, self.seen = stage.tables[0], stage.before[0], {}

    def follow(self, step):
        for slot, start in zip(step.slots.tolist(), step.query_starts.tolist(), strict=False):
            kept = range(self.before.computed[slot], self.table.computed[slot])
            for index, position in enumerate(kept, start):
                self.seen[position] = torch.cat([step.taps[index], step.hidden[index]])

    def propose(self, slots, count):
        for slot in slots:
            self.table.tokens[slot, self.table.lengths[slot] :][:count] = FEW[0]


def test_a_drafter_sees_the_hidden_states_of_every_token(folder, monkeypatch):
    watcher = Watcher()
    monkeypatch.setattr(prepare, "load_drafter", lambda *_: watcher)
    engine = start_engine(folder, speculative_config=rounded(folder), device="cpu", **TIGHT)
    (answer,) = run(engine, random_prompts(30), 20, sampling=WARM(allowed_token_ids=FEW[:2]))
    assert sum(engine.load.acceptance.accepted) > 0
    tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
    expected = Reference(folder).model(tokens, output_hidden_states=True).hidden_states
    seen = torch.stack([watcher.seen[position] for position in range(49)])
    torch.testing.assert_close(seen, torch.cat(expected, dim=-1)[0], rtol=0, atol=1e-4)


def test_what_cannot_be_speculated_for_is_refused_with_the_cause(folder, tmp_path):
    other = write_checkpoint(tmp_path, vocab_size=300)
    for settings, cause in [
        ({"speculative_config": {"model": str(other)}}, "vocabulary of 300 tokens"),
        (
            {"speculative_config": {"model": str(tmp_path / "gone")}},
            "draft model .* does not exist",
        ),
        ({"speculative_config": SUFFIX, "runner": "pooling"}, "writes no text"),
        ({"speculative_config": SUFFIX, "max_num_batched_tokens": 8}, "does not fit a step"),
    ]:
        with pytest.raises(StartupError, match=cause):
            start_engine(folder, **settings)
