import asyncio
import json
import math
import threading
from types import SimpleNamespace

import msgspec
import pytest

from headrace.api.openai.logprobs import chat_logprobs, completion_logprobs, prompt_logprobs
from headrace.api.openai.reply import Reply
from headrace.api.threads import MANY_SCORED
from headrace.frontend.outputs import Logprob
from tests.serving.fixtures import NAME
from tests.serving.scripted import CONTEXT

PROMPT = "The lighthouse keeper climbed the stairs and"


@pytest.fixture
def complete(server):
    defaults = {"model": NAME, "prompt": PROMPT, "temperature": 0, "max_tokens": 5}
    return lambda **fields: server.sdk.completions.create(**defaults | fields)


@pytest.mark.hub
def test_text_ids_and_batches_of_either_agree(complete):
    prompts = [PROMPT, "Water flows"]
    alone = [complete(prompt=p, extra_body={"return_token_ids": True}).choices[0] for p in prompts]
    ids = [choice.prompt_token_ids for choice in alone]
    assert complete(prompt=ids[0]).choices[0].text == alone[0].text
    for batch in (prompts, ids):
        reply = complete(prompt=batch, n=2)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert [c.text for c in reply.choices] == [alone[0].text] * 2 + [alone[1].text] * 2
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(map(len, ids)),
            20,
        )


@pytest.mark.hub
def test_a_streamed_batch_folds_to_the_whole_answer(complete):
    fields = {"prompt": [PROMPT, "Water flows"], "n": 2, "temperature": 1, "seed": 5}
    fields |= {"echo": True, "logprobs": 1}
    deltas = [choice for chunk in complete(stream=True, **fields) for choice in chunk.choices]
    for choice in complete(**fields).choices:
        own = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.text for delta in own) == choice.text
        for column in ("tokens", "text_offset"):
            folded = [entry for delta in own for entry in getattr(delta.logprobs, column)]
            assert folded == getattr(choice.logprobs, column)


@pytest.mark.hub
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(complete, max_tokens):
    reply = complete(echo=True, logprobs=2, max_tokens=max_tokens)
    text, scores = reply.choices[0].text, reply.choices[0].logprobs
    assert text.startswith(PROMPT) and (text == PROMPT) == (max_tokens == 0)
    assert reply.usage.completion_tokens == max_tokens
    assert len(scores.tokens) == reply.usage.total_tokens and "".join(scores.tokens) == text
    assert all(map(text.startswith, scores.tokens, scores.text_offset))
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    rows = list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))
    assert all(top[token] == logprob <= 0 for token, logprob, top in rows[1:])


def test_a_prompt_may_fill_the_context_if_no_token_is_asked_for(scripted):
    for extra, max_tokens, status in [(0, 0, 200), (0, 1, 400), (1, 0, 400)]:
        body = {"prompt": [7] * (CONTEXT + extra), "max_tokens": max_tokens}
        assert scripted.http.post("/v1/completions", json=body).status_code == status


@pytest.mark.hub
def test_a_stop_string_is_named_and_never_shown(complete):
    base = complete(max_tokens=8).choices[0].text
    stop = base[6:15]
    chunks = [chunk.choices[0] for chunk in complete(max_tokens=8, stop=stop, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == base[: base.index(stop)]
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("stop", stop)


def test_cached_tokens_are_reported_and_kept_within_a_salt(toy_server):
    def cached(salt, prompts=1):
        reply = toy_server.sdk.completions.create(
            model=NAME,
            prompt=[list(range(70))] * prompts,
            max_tokens=3,
            extra_body={"cache_salt": salt},
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "a", "b")] == [0, 64, 0]
    assert cached("a", prompts=2) == 128


def test_allowed_token_ids_and_truncation_reach_the_engine(toy_server):
    extras = {"allowed_token_ids": [9], "truncate_prompt_tokens": 2, "return_token_ids": True}
    (choice,) = toy_server.sdk.completions.create(
        model=NAME, prompt=[6, 7, 8], max_tokens=2, extra_body=extras
    ).choices
    assert (choice.prompt_token_ids, choice.token_ids) == ([7, 8], [9, 9])


def test_with_no_tokenizer_tokens_are_named_by_id(toy_server):
    reply = toy_server.sdk.completions.create(
        model=NAME, prompt=[7, 8], max_tokens=1, echo=True, logprobs=0, logit_bias={"9": 100}
    )
    assert reply.choices[0].logprobs.tokens == ["token_id:7", "token_id:8", "token_id:9"]


def test_long_prompts_are_scored_alike_whole_and_streamed(toy_server):
    prompts = [[7 + (at + shift) % 50 for at in range(MANY_SCORED + 1)] for shift in (0, 1)]
    fields = {"model": NAME, "prompt": prompts, "max_tokens": 3, "temperature": 0, "n": 1}
    fields |= {"echo": True, "logprobs": 2, "extra_body": {"prompt_logprobs": 2}}
    whole = toy_server.sdk.completions.create(**fields).choices
    chunks = toy_server.sdk.completions.create(stream=True, **fields)
    deltas = [choice for chunk in chunks for choice in chunk.choices]
    for prompt, choice in zip(prompts, whole, strict=True):
        own = [delta for delta in deltas if delta.index == choice.index]
        assert [token for delta in own for token in delta.logprobs.tokens] == choice.logprobs.tokens
        for scored in (choice.prompt_logprobs, own[0].prompt_logprobs):
            assert [int(next(iter(position))) for position in scored[1:]] == prompt[1:]


def test_streamed_usage_never_falls_while_long_prompts_are_written(toy_server):
    prompts = [[7 + shift] * (MANY_SCORED + 1) for shift in range(3)]
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = toy_server.sdk.completions.create(
        model=NAME, prompt=prompts, max_tokens=30, n=2, echo=True, logprobs=5, stream=True,
        stream_options=options, extra_body={"ignore_eos": True},
    )  # fmt: skip
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 3 * 2 * 30


@pytest.mark.parametrize(("each", "on_loop"), [(1, True), (MANY_SCORED // 2 + 1, False)])
def test_long_answers_logprobs_are_written_off_the_event_loop(each, on_loop):
    reply = SimpleNamespace(
        _unsent=dict.fromkeys((0, 1), SimpleNamespace(logprobs=[{}] * each)),
        _begun={0, 1},
        _write=lambda deltas: threading.current_thread(),
    )
    assert (asyncio.run(Reply._take(reply, [0, 1])) is threading.current_thread()) == on_loop


def as_sent(content):
    return json.loads(msgspec.json.encode(content))


def test_an_impossible_token_has_a_finite_logprob():
    positions = [{4: Logprob(-math.inf, 9, "a"), 5: Logprob(-math.inf, 1, "b")}]
    scored = as_sent(prompt_logprobs([None, *positions]))
    assert scored[0] is None and scored[1]["4"]["logprob"] == -9999
    for shape in (chat_logprobs(positions, 1, bytes), completion_logprobs(positions, 0)):
        assert "-9999" in (text := json.dumps(as_sent(shape))) and "null" not in text


def test_a_token_keeps_its_logprob_beside_another_with_the_same_text():
    half = "\N{REPLACEMENT CHARACTER}"
    positions = [{4: Logprob(-3.0, 2, half), 5: Logprob(-1.0, 1, half)}]
    assert as_sent(completion_logprobs(positions, 0))["top_logprobs"] == [{half: -3.0}]
