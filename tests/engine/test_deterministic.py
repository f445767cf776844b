"""Under `deterministic`, a request's answer is the same to the bit, whatever else happens."""

import itertools

import pytest

from headrace.errors import StartupError
from headrace.protocol.request import Request, Sampling
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import Answer, Reference, assert_matches, run, start_engine
from tests.models.test_mixtures import FAMILIES

REWIRED = {"model_impl": "transformers"}
QUANTIZED = {"quantization": "int4", "device": "cpu", "dtype": "bfloat16"}
MODELS = {
    "qwen3": ("qwen3", {"head_dim": 64}, {"dtype": "bfloat16", "async_scheduling": True}),
    "int4": ("qwen3_moe", FAMILIES["qwen3_moe"], QUANTIZED),
    "qwen2_moe": ("qwen2_moe", FAMILIES["qwen2_moe"], {"dtype": "bfloat16"}),
    "deepseek_v3": ("deepseek_v3", FAMILIES["deepseek_v3"], {"dtype": "float32"}),
    "rewired_mixtral": ("mixtral", FAMILIES["mixtral"], REWIRED | {"dtype": "bfloat16"}),
    "rewired_gemma2": ("gemma2", {"head_dim": 32, "sliding_window": 24}, {"dtype": "float32"}),
    # On the CPU, 77 activations end in the middle of a vector.
    "rewired_phi": ("phi", {"intermediate_size": 77, "hidden_act": "silu"}, {"dtype": "float32"}),
}
PROMPTS = random_prompts(70, 1, 33, 45)
SAMPLINGS = (
    Sampling(),
    Sampling(temperature=0.9, top_p=0.8, seed=1),
    Sampling(temperature=1.0, seed=2, repetition_penalty=1.2),
    Sampling(temperature=0.7, top_k=20, seed=3),
)
NEW_TOKENS = 16
IDS = itertools.count(1 << 20)


def answers(engine, picks, salt, scored=True, interrupted=False):
    """By pick. If `interrupted`, urgent requests take every slot once the answers have begun."""
    found = {next(IDS): (pick, Answer(PROMPTS[pick])) for pick in picks}
    for number, (pick, answer) in found.items():
        wanted = {"logprobs": 2 + 3 * pick, "prompt_logprobs": pick if scored else None}
        request = Request(
            number, answer.prompt, NEW_TOKENS, SAMPLINGS[pick], cache_salt=salt, **wanted
        )
        engine.scheduler.add(request)
    for step in itertools.takewhile(lambda _: not engine.idle, itertools.count()):
        if interrupted and step == 5:
            for prompt in random_prompts(5, 9, 3, 2, seed=1):
                engine.scheduler.add(Request(next(IDS), prompt, NEW_TOKENS, priority=-1))
        for update in engine.step():
            if update.id in found:
                answer = found[update.id][1]
                answer.tokens += update.tokens
                answer.scores += update.scores or []
                answer.prompt_scores += update.prompt_scores or []
                answer.cached_tokens += update.cached_tokens
    return dict(found.values())


def assert_same(found, expected, when):
    for pick, answer in found.items():
        for field in ("prompt_scores", "scores", "tokens"):
            pairs = zip(getattr(answer, field), getattr(expected[pick], field), strict=False)
            for index, (ours, alone) in enumerate(pairs):
                assert ours == alone, f"{when}: request {pick} first differs at {field}[{index}]"
        assert len(answer.tokens) == len(answer.scores) == NEW_TOKENS


@pytest.mark.parametrize("name", MODELS)
def test_answers_do_not_depend_on_the_rest(tmp_path, name):
    family, fields, settings = MODELS[name]
    folder = write_checkpoint(tmp_path, family, **fields)
    engine, everyone = start_engine(folder, deterministic=True, **settings), range(len(PROMPTS))
    alone = {pick: answers(engine, [pick], "alone")[pick] for pick in everyone}
    assert len(alone[0].prompt_scores) == len(PROMPTS[0]) - 1
    assert_same(answers(engine, everyone[::-1], "batched"), alone, "batched, in other chunks")

    cached = answers(engine, everyone, "alone", scored=False)
    assert cached[0].cached_tokens == 64
    assert_same(cached, alone, "after a prefix hit")

    assert_same(answers(engine, everyone, "new", False, interrupted=True), alone, "preempted")
    assert engine.load.preemptions >= len(PROMPTS)

    # What was decoded a token at a time, now as a prompt.
    (again,) = run(engine, [PROMPTS[0] + alone[0].tokens], 2, prompt_logprobs=2, logprobs=2)
    assert again.prompt_scores[-NEW_TOKENS:] == alone[0].scores
    if settings["dtype"] == "float32":
        assert_matches(again, Reference(folder))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


def test_drafts_change_nothing(llama):
    """The model drafts for itself, so that most steps verify whole rows."""
    drafts = {"model": str(llama), "num_speculative_tokens": 3, "self_tuning": False}
    plain, drafting = (
        start_engine(llama, deterministic=True, dtype="bfloat16", speculative_config=config)
        for config in ({}, drafts)
    )
    assert_same(answers(drafting, [0, 1, 2], ""), answers(plain, [0, 1, 2], ""), "with drafts")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kernels": "reference"}, "kernels='reference'"),
        ({"compile": True}, "compile"),
        ({"device": "cpu", "kernels": "portable"}, "kernels='portable' on the CPU"),
        pytest.param({"enable_lora": True}, "enable_lora on a GPU", marks=pytest.mark.gpu),
        pytest.param({"quantization": "int8"}, "quantized_linear", marks=pytest.mark.gpu),
    ],
)
def test_settings_that_cannot_hold_are_refused(llama, settings, named):
    with pytest.raises(StartupError, match=f"deterministic=True does not work with .*{named}"):
        start_engine(llama, deterministic=True, **settings)


@pytest.mark.parametrize(
    ("stray", "named"),
    [
        (lambda x: x.cumsum(-1), "PyTorch's cumsum may depend on the batch"),
        (lambda x: x - x.mean(0), "its mean runs across tokens"),
        (lambda x: x @ x.T @ x, "its mm runs across tokens"),
    ],
)
def test_arithmetic_that_may_follow_the_batch_is_refused(llama, monkeypatch, stray, named):
    monkeypatch.setattr("headrace.models.mlp.MLP.forward", lambda self, x: stray(x))
    with pytest.raises(StartupError, match=named):
        start_engine(llama, deterministic=True)


def test_recurrent_models_are_refused(tmp_path):
    folder = write_checkpoint(tmp_path, "mamba", state_size=8)
    with pytest.raises(StartupError, match="does not work with models with recurrent state"):
        start_engine(folder, deterministic=True)
