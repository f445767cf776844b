"""Each draft position gets the mask that a plain step would have had there."""

import pytest
from msgspec.structs import replace

from headrace.protocol.request import Allowance
from tests.checkpoints import random_prompts, write_checkpoint, write_tokenizer
from tests.engine.test_grammar import LONG, Bench
from tests.runner.speculation.test_verifier import NGRAM, rounded


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model")))


def answers(bench):
    regexes = [LONG, None, r"(ab|ba){3,9}", r"(ab){4}", "[ab]{6}"]
    requests = [
        bench.request(regex, prompt, temperature=1, max_tokens=44, min_tokens=10)
        for regex, prompt in zip(regexes, random_prompts(9, 3, 21, 5, 2), strict=True)
    ]
    a, b, mark = (bench.token(text) for text in "ab!")
    thinking = bench.request("(ab){5}", after="!", temperature=1, logit_bias={a: 9, b: 9})
    limited = replace(thinking.constraint, allowance=Allowance(12, "!", (mark,)))
    ran = bench.run(*requests, replace(thinking, constraint=limited))
    return [(tokens, last.finish) for tokens, last in ran]


@pytest.fixture(scope="module")
def expected(folder):
    return answers(Bench(folder, dtype="float32"))


@pytest.mark.parametrize("method", ["ngram", "model"])
def test_constrained_answers_are_those_of_plain_steps(folder, expected, method):
    config = NGRAM if method == "ngram" else rounded(folder)
    bench = Bench(folder, dtype="float32", speculative_config=config, async_scheduling=True)
    assert answers(bench) == expected
    if method == "ngram":  # the rounded model knows no grammar, and is seldom right under one
        before = sum(bench.engine.load.acceptance.accepted)
        assert bench.text(bench.request("[ab]{40}", temperature=1)).strip("ab") == ""
        assert sum(bench.engine.load.acceptance.accepted) > before
