"""Several grammar processes for one engine."""

import re
import signal

import numpy as np
import pytest

from headrace.engine.grammar import pool as pool_module
from headrace.engine.grammar.pool import Pool
from headrace.engine.grammar.process import GrammarProcess
from headrace.protocol.messages import Vocabulary
from headrace.protocol.request import Constraint
from tests.checkpoints import VOCAB, random_prompts, write_checkpoint, write_tokenizer
from tests.engine.test_grammar import END, LONG, Bench
from tests.runner.speculation.test_verifier import NGRAM

REGEXES = [LONG, "[ab]{30}", None, r"(ab|ba){3,9}", "[0-9]{1,3}", LONG, r"(ab){9}", "[xy]{25}"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def start(folder, monkeypatch):
    """Engines that may have three processes, and deal them two requests at a time."""
    monkeypatch.setattr(pool_module, "HAND", 2)
    pools = []

    def start(**settings):
        bench = Bench(folder, dtype="float32", async_scheduling=True, **settings)
        bench.pool._size = 3
        pools.append(bench.pool)
        return bench

    yield start
    for process in (process for pool in pools for process in pool.processes):
        process.child.close()


def crowd(bench, regexes=REGEXES):
    prompts = random_prompts(*range(3, 3 + len(regexes)))
    fields = {"temperature": 1, "min_tokens": 5}
    return [bench.request(*pair, **fields) for pair in zip(regexes, prompts, strict=True)]


def fill_up(bench):
    assert not any(last.error for _, last in bench.run(*crowd(bench)))
    while not all(process.listening for process in bench.pool.processes):
        bench.pool.attend(1)
    assert len(bench.pool.processes) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("drafts", [None, NGRAM], ids=["plain", "drafts"])
def test_answers_do_not_depend_on_how_many_processes_make_the_masks(start, drafts, device):
    there = {"device": device} | ({"kernels": "portable"} if device == "gpu" else {})
    bench, homes = start(speculative_config=drafts, **there), set()
    alone = [bench.run(request)[0][0] for request in crowd(bench)]
    assert len(bench.pool.processes) == 1
    fill_up(bench)
    together = bench.run(
        *crowd(bench), meanwhile=lambda _: homes.update(bench.pool._homes.values())
    )
    assert [tokens for tokens, _ in together] == alone
    assert len(homes) == 3 and not bench.pool._homes
    for regex, tokens in zip(REGEXES, alone, strict=True):
        assert not regex or re.fullmatch(f"{regex}</s>", bench.tokenizer.decode(tokens))


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("fate", "why"), [(signal.SIGKILL, "has stopped"), (signal.SIGSTOP, "took too long")]
)
def test_a_lost_process_costs_only_its_own_requests(start, monkeypatch, fate, why, place):
    bench, doomed = start(), set()
    fill_up(bench)
    expected = [tokens for tokens, _ in bench.run(*crowd(bench, [LONG] * 6))]
    victim, requests = bench.pool.processes[place], crowd(bench, [LONG] * 6)

    def strike(update):
        if not doomed and not bench.engine._constraints.compiling:
            doomed.update(id_ for id_, home in bench.pool._homes.items() if home is victim)
            monkeypatch.setattr(pool_module, "PATIENCE_SECONDS", 2)
            victim.child.process.send_signal(fate)

    results = bench.run(*requests, meanwhile=strike)
    assert len(doomed) == 2 and not victim.child.alive
    for request, whole, (tokens, last) in zip(requests, expected, results, strict=True):
        if request.id in doomed:
            assert why in last.error and tokens == whole[: len(tokens)]
        else:
            assert tokens == whole
    fill_up(bench)


def refuse(*arguments):
    raise OSError("no more processes")


def stillborn(*arguments):
    process = GrammarProcess(*arguments)
    process.child.process.kill()
    process.child.process.wait()
    return process


@pytest.mark.parametrize("failing", [refuse, stillborn])
def test_a_process_that_cannot_start_fails_requests_only_if_there_is_no_other(
    start, monkeypatch, failing
):
    bench, tries = start(), []

    def fail(*arguments):
        tries.append(arguments)
        return failing(*arguments)

    monkeypatch.setattr(pool_module, "GrammarProcess", fail)
    ((_, last),) = bench.run(bench.request(LONG))
    assert "its process" in last.error

    monkeypatch.setattr(pool_module, "GrammarProcess", GrammarProcess)
    assert bench.text(bench.request("again")) == "again"

    monkeypatch.setattr(pool_module, "GrammarProcess", fail)
    for _ in range(2):
        assert not any(last.error for _, last in bench.run(*crowd(bench)))
    assert len(bench.pool.processes) == 1 and 2 <= len(tries) <= 3

    monkeypatch.setattr(pool_module, "GrammarProcess", GrammarProcess)
    bench.pool._grow_after -= pool_module.RETRY_SECONDS
    fill_up(bench)


def test_a_light_load_keeps_every_process_warm(start):
    fill_up(bench := start())
    homes = set()
    for _ in range(6):
        bench.run(bench.request("ab"), meanwhile=lambda _: homes.update(bench.pool._homes.values()))
    assert len(homes) == 3


def test_a_process_that_died_while_idle_costs_nothing(start):
    fill_up(bench := start())
    bench.pool.processes[1].child.process.kill()
    bench.pool.processes[1].child.process.wait()
    fill_up(bench)


@pytest.mark.parametrize(
    ("cores", "shares"), [(0, [32]), (7, [32]), (8, [16, 16]), (64, [8, 8, 8, 8])]
)
def test_a_first_burst_is_shared_out_and_filled_at_once(folder, monkeypatch, cores, shares):
    vocabulary = Vocabulary((folder / "tokenizer.json").read_bytes(), VOCAB, [END])
    pool, news, asked = Pool(vocabulary, 32, cores, None), {}, []
    for request_id in range(32):
        pool.open(request_id, Constraint("start: /[ab]+/"))
    while len(news) < 32:
        pool.attend(1)
        news |= pool.take_news()
    assert set(news.values()) == {None}

    def answered(process, sent):  # each can answer before the first is waited for
        if not asked:
            asked.extend(each.channel.readable_within(20_000) for each in pool.processes)
        return Pool._await(pool, process, sent)

    with monkeypatch.context() as patch:
        patch.setattr(pool, "_await", answered)
        answers = pool.fill({request_id: [] for request_id in range(32)}, {})
    assert [len(order.tokens) for order, _ in answers] == shares and all(asked)
    assert {bool(order.watch) for order, _ in answers} == {cores >= 8}
    masks = pool.masks.rows[1:]
    assert (masks == masks[0]).all() and 0 < np.unpackbits(masks[0]).sum() < VOCAB
    for process in pool.processes:
        process.child.close()
