"""Grammars in the step loop, with one step in flight and with two."""

import itertools
import re
from collections import defaultdict
from concurrent.futures import Future

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from headrace import SamplingParams, StructuredOutputsParams
from headrace.config.engine import EngineConfig
from headrace.engine.grammar.matchers import Matchers
from headrace.frontend.gate import Gate
from headrace.frontend.tokenizer import Tokenizer
from headrace.protocol.grammar import mask_bytes
from headrace.protocol.messages import Ready, Vocabulary
from headrace.protocol.request import Allowance, Constraint
from tests.checkpoints import VOCAB, random_prompts, write_checkpoint, write_tokenizer
from tests.matching import start_engine
from tests.serving.fixtures import wait_for

END = 2
LONG = r"([a-c][0-9]-){14}"


class Bench:
    def __init__(self, folder, backend="auto", **settings):
        self.engine, self.tokenizer = start_engine(folder, **settings), Tokenizer(folder)
        self.vocabulary = Vocabulary(self.tokenizer.serialize()[0], VOCAB, [END])
        self.engine.learn(self.vocabulary)
        self.pool = self.engine._constraints.pool
        ready = Ready(self.engine.capacity, VOCAB)
        config = EngineConfig(model=str(folder), structured_outputs_config={"backend": backend})
        self.gate = Gate(config, folder, self.tokenizer, ready)

    def request(self, regex, prompt=(5, 6), after=None, **fields):
        form = StructuredOutputsParams(regex=regex) if regex else None
        params = SamplingParams(**{"max_tokens": 50, "seed": 1} | fields, structured_outputs=form)
        return self.gate.check(prompt, params, grammar_after=after).requests[0]

    def run(self, *requests, meanwhile=lambda update: None):
        """Each request's tokens, and its last update."""
        tokens, last = defaultdict(list), {}
        for request in requests:
            self.engine.add(request)
        while not self.engine.idle:
            for update in self.engine.step():
                tokens[update.id] += update.tokens
                last[update.id] = update
                meanwhile(update)
        assert self.engine.load.pages_in_use == 0
        return [(tokens[request.id], last.get(request.id)) for request in requests]

    def text(self, request):
        ((tokens, last),) = self.run(request)
        assert (last.finish, tokens[-1]) == ("stop", END)
        return self.tokenizer.decode([self.token("a"), *tokens[:-1]])[1:]

    def token(self, text):
        (token, *_) = (t for t in range(VOCAB)[::-1] if self.tokenizer.decode_piece(t) == text)
        return token


SETUPS = [
    ("byte-level", True, "cpu"),
    ("byte-fallback", False, "cpu"),
    pytest.param(("byte-level", True, "gpu"), marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def bench(request, tmp_path_factory):
    kind, overlap, device = request.param
    folder = write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model")), kind)
    tight = {"kv_cache_memory_bytes": 10 * 16 * 1024, "max_num_batched_tokens": 16}  # ten pages
    there = {"device": device} | ({"kernels": "portable"} if device == "gpu" else {})
    return Bench(folder, async_scheduling=overlap, dtype="float32", **tight, **there)


def test_chunks_preemption_and_neighbours_change_no_answer(bench):
    prompts = random_prompts(40, 3, 21, 35, 18, 9)
    regexes = [LONG, LONG, None, LONG, None, LONG]

    def requests():
        return [bench.request(*pair, logprobs=1) for pair in zip(regexes, prompts, strict=True)]

    alone = [bench.run(request)[0][0] for request in requests()]
    before = bench.engine.load.preemptions
    assert [tokens for tokens, _ in bench.run(*requests())] == alone
    assert bench.engine.load.preemptions > before
    for regex, tokens in zip(regexes, alone, strict=True):
        assert not regex or re.fullmatch(f"{regex}</s>", bench.tokenizer.decode(tokens))


def test_min_tokens_holds_as_far_as_the_grammar_can_go(bench):
    eager = {"logit_bias": {END: 100}, "min_tokens": 7}
    assert len(bench.text(bench.request("[0-9]+", **eager))) == 7
    assert len(bench.text(bench.request("[0-9]{1,3}", **eager))) == 3


def test_a_bias_chooses_only_among_what_is_allowed(bench):
    bias = {bench.token("x"): 100, bench.token("7"): 50}
    request = bench.request("[0-9]{5}", logit_bias=bias, repetition_penalty=1.1, top_k=20)
    assert bench.text(request) == "77777"


def test_ignore_eos_pads_a_finished_answer(bench):
    ((tokens, last),) = bench.run(bench.request("7", ignore_eos=True, max_tokens=5))
    assert (tokens, last.finish) == ([bench.token("7"), END, END, END, END], "length")


@pytest.mark.parametrize(("piece", "count"), [("<s>", 1), ("x", 3)])
def test_a_grammar_starts_after_its_marker(bench, piece, count):
    bias = {END: 100, bench.token(piece): 50}
    request = bench.request("[0-9]{4}", after=piece * count, logit_bias=bias)
    assert re.fullmatch(piece * count + "[0-9]{4}", bench.text(request))


def test_no_token_runs_past_the_marker(bench):
    matchers, masks = Matchers(bench.vocabulary), np.zeros((1, mask_bytes(VOCAB)), np.uint8)
    matchers.open(0, Constraint('start: "1"', after="xh")).result()

    def allows(written, piece):
        matchers.fill({0: [bench.token(written)]}, masks)
        return np.unpackbits(masks, bitorder="little")[bench.token(piece)]

    assert allows("a", "he") and not allows("x", "he") and allows("x", "h")
    assert not allows("h", "a")


def test_a_slow_grammar_holds_up_no_other(bench, monkeypatch):
    matchers, release = Matchers(bench.vocabulary), Future()
    slow, compile_ = Constraint('start: "slow"'), matchers._compile
    monkeypatch.setattr(
        matchers, "_compile", lambda each: compile_(release.result() if each == slow else each)
    )
    waiting = [matchers.open(request_id, slow) for request_id in range(100)]
    try:
        matchers.open(100, Constraint('start: "quick"')).result(timeout=60)
        assert not any(start.done() for start in waiting)
    finally:
        release.set_result(slow)


def test_a_matcher_that_fails_fails_alone(bench):
    broken = replace(bench.request("a"), constraint=Constraint("start: missing"))
    dead_end = replace(bench.request("a"), constraint=Constraint('start: /[0-9]{3}/ x\nx: x "a"'))
    results = bench.run(broken, dead_end, bench.request(LONG), bench.request(None, max_tokens=5))
    assert [last.finish for _, last in results] == ["error", "error", "stop", "length"]
    assert "missing" in results[0][1].error and results[1][0]


def test_the_death_of_the_grammar_process_costs_only_the_constrained(bench):
    victim, masks = bench.request(LONG), bench.pool.masks

    def kill(update):
        if update.id == victim.id:
            for process in bench.pool.processes:
                process.child.process.kill()

    results = bench.run(victim, bench.request(None, ignore_eos=True), meanwhile=kill)
    assert [last.finish for _, last in results] == ["error", "length"]
    assert bench.text(bench.request("again")) == "again"
    assert bench.pool.masks is masks  # which a device may be reading


def test_a_grammar_process_that_stays_awake_between_steps_sleeps_when_they_stop(bench, monkeypatch):
    expected = bench.text(bench.request(LONG))
    monkeypatch.setattr(bench.pool, "_watch", 0.05)
    process, steps = psutil.Process(bench.pool.processes[0].child.process.pid), itertools.count()

    def pause(update):
        if next(steps) % 10 == 9:
            wait_for(lambda: process.status() == psutil.STATUS_SLEEPING)

    assert bench.text(bench.request(LONG)) == expected
    assert bench.run(bench.request(LONG), meanwhile=pause)[0][1].finish == "stop"


def test_a_request_may_be_aborted_at_any_stage(bench):
    unsent, compiling, running = (bench.request(LONG) for _ in range(3))
    for request in (unsent, compiling):
        bench.engine.add(request)
    bench.engine.abort(unsent.id)
    bench.engine.step()
    bench.engine.abort(compiling.id)
    kept = bench.request(LONG)
    results = bench.run(running, kept, meanwhile=lambda update: bench.engine.abort(running.id))
    assert results[1][1].finish == "stop" and len(results[0][0]) <= 1


@pytest.mark.parametrize("regex", [None, "[0-9]{4}"])
@pytest.mark.parametrize("marker", ["<s>", "xy"])
def test_reasoning_is_closed_once_its_allowance_is_spent(bench, regex, marker):
    spelling = tuple(map(bench.token, [marker] if marker == "<s>" else marker))
    a = bench.token("a")

    def tokens(allowed, bias):
        request = bench.request(regex, after=marker, logit_bias=bias, max_tokens=9)
        allowance = Allowance(allowed, marker, spelling)
        constraint = replace(request.constraint or Constraint(""), allowance=allowance)
        return bench.run(replace(request, constraint=constraint))[0][0]

    seven = bench.token("7")
    then = [seven if regex else a] * 4
    for allowed in (0, 3):
        expected = [a] * allowed + [*spelling, *then]
        assert tokens(allowed, {a: 100, seven: 50})[: len(expected)] == expected


def test_reasoning_that_ends_in_time_is_not_closed_again(bench):
    matchers, masks = Matchers(bench.vocabulary), np.zeros((1, mask_bytes(VOCAB)), np.uint8)
    allowance = Allowance(3, "xh", (bench.token("x"), bench.token("h")))
    matchers.open(0, Constraint("", allowance=allowance)).result()
    for piece in ["x", "he", "a", "a"]:
        matchers.fill({0: [bench.token(piece)]}, masks)
        assert masks.min() == 0xFF
