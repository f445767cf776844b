"""Sweeps, conversations and the clock of the load generator."""

import asyncio
import json
from itertools import pairwise, takewhile
from statistics import fmean, stdev

import pytest

from headrace.bench import chart, load
from headrace.bench.report import Trace, summarize
from headrace.bench.workload import Sweep, Workload
from headrace.cli import main
from headrace.errors import HeadraceError
from tests.serving.fixtures import KEY

SHARED = {"num_turns": 3, "random_prefix_len": 20, "prefix_repetition_num_prefixes": 2}


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in a sleep, or when a test says so."""

    class Clock:
        now = 0.0

    async def sleep_until(moment):
        await asyncio.sleep(0)
        Clock.now = max(Clock.now, moment)

    monkeypatch.setattr(load, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(load, "_sleep_until", sleep_until)
    return Clock


def test_a_stall_of_the_generator_is_charged_to_the_requests_it_held_up(clock):
    workload, traces = Workload(num_prompts=50, request_rate=10), []

    async def ask(prompt, length, trace):
        traces.append(trace)
        clock.now += 100 * (len(traces) == 2)  # the first after the warm-up blocks the loop
        trace.chunk_times.append(clock.now)

    report = asyncio.run(load.play(workload, ask))
    assert [trace.sent for trace in traces[1:]] == [each.seconds for each in workload.arrivals()]
    assert report.ttft_ms.p50 > 90_000 and report.send_lag_ms.p50 > 90_000


def test_a_wait_for_a_place_is_not_counted(clock):
    async def ask(prompt, length, trace):
        await asyncio.sleep(0)
        clock.now += 1
        trace.chunk_times.append(clock.now)

    report = asyncio.run(load.play(Workload(num_prompts=5, max_concurrency=1), ask))
    assert (report.ttft_ms.p99, report.duration_s) == (1000, 5)


def test_conversations_begin_as_a_poisson_process_that_keeps_the_request_rate():
    arrivals = Workload(num_prompts=6000, input_len=1, request_rate=30, num_turns=3).arrivals()
    gaps = [b.seconds - a.seconds for a, b in pairwise(arrivals)]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.1, 0.1), rel=0.1)


def shared(a, b):
    return sum(takewhile(bool, map(int.__eq__, a, b)))


def test_a_boundless_cache_reaches_the_ideal_hit_rate(clock):
    seen = []

    async def ask(prompt, length, trace):
        answer = [-len(seen) - 1] * length
        trace.cached_tokens = max((shared(prompt, old) for old in seen), default=0)
        seen.append(prompt + answer)
        trace.chunk_times.append(clock.now)
        if trace.answer is not None:
            trace.answer += answer

    workload = Workload(num_prompts=20, input_len=5, output_len=7, think_time=2, **SHARED)
    report = asyncio.run(load.play(workload, ask))
    assert (report.completed, report.input_tokens) == (20, 7 * 25 + 7 * 37 + 6 * 49)
    assert report.cached_tokens == 5 * 20 + 7 * 32 + 6 * 44
    assert report.prefix_hit_rate == report.ideal_prefix_hit_rate
    assert report.duration_s > 2


def test_a_failed_turn_ends_its_conversation():
    lengths = []

    async def ask(prompt, length, trace):
        lengths.append(len(prompt))
        if len(prompt) > 5:
            raise HeadraceError("Too long.")
        trace.answer.append(0)
        trace.chunk_times.append(trace.sent)

    report = asyncio.run(load.play(Workload(num_prompts=4, num_turns=4, input_len=5), ask))
    assert (lengths, report.completed, report.failed) == ([5, 5, 11], 1, 3)
    assert (report.first_error, report.prefix_hit_rate) == ("Too long.", None)


def test_conversations_are_refused_if_answers_come_without_token_ids():
    async def ask(prompt, length, trace):
        trace.chunk_times.append(trace.sent)

    with pytest.raises(HeadraceError, match="return_token_ids"):
        asyncio.run(load.play(Workload(num_turns=2), ask))


def test_no_run_of_a_sweep_repeats_a_prompt_of_another_or_of_another_seed():
    sweep = Sweep(request_rates=(1, 1, 5), seconds_per_rate=2)
    runs = [run for seed in (0, 1) for run in sweep.runs(Workload(prompt_seed=seed))]
    assert [run.num_prompts for run in runs] == [2, 2, 10] * 2
    assert len({tuple(each.prompt) for run in runs for each in run.arrivals()}) == 28


def test_a_sweep_of_conversations_finds_the_servers_own_answers_cached(toy_server, capsys):
    flags = "--num-prompts 6 --num-turns 3 --input-len 20 --output-len 20 --random-prefix-len 32"
    flags += " --max-concurrency 1 --request-rates 500 1000 --json"
    assert main(["bench", "--url", toy_server.url, "--api-key", KEY, *flags.split()]) == 0
    reports = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [report["request_rate"] for report in reports] == [500, 1000]
    # Later turns repeat 72 and 112 tokens, of which the last was never computed: pages of 16.
    cached, sent = 32 + 2 * (64 + 96), 2 * (52 + 92 + 132)
    assert [report["prefix_hit_rate"] for report in reports] == [cached / sent] * 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--request-rates 1 0", "request_rates"),
        ("--request-rates 1 --request-rate 2", "not both"),
        ("--request-rates 1 --seconds-per-rate 2 --num-prompts 3", "not both"),
        ("--seconds-per-rate 2", "needs --request-rates"),
        ("--think-time 1", "needs --num-turns"),
        ("--prefix-repetition-num-prefixes 2", "needs --random-prefix-len"),
        ("--plot curve.txt", ".svg or .png"),
        ("--plot missing/curve.svg", "no folder missing"),
        ("--plot curve.svg", "pip install matplotlib"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(flags, cause, capsys, monkeypatch):
    monkeypatch.setattr(chart, "find_spec", lambda name: None)
    monkeypatch.delattr("headrace.bench.online.bench_server")
    assert main(["bench", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


def test_the_curve_names_each_rate_and_its_failures(tmp_path):
    pytest.importorskip("matplotlib")
    done, failed = Trace(0, 9, [1, 2], output_tokens=2), Trace(0, 9, error="No.")
    reports = [summarize([done, failed], 1, 37), summarize([failed], 1, 5)]
    chart.draw_curves(tmp_path / "curve.svg", {"one": reports})
    assert (tmp_path / "curve.svg").read_text().count("37 (1 failed)") == 2
