import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from headrace.errors import EngineError
from headrace.frontend.outputs import CompletionOutput, RequestOutput
from headrace.protocol.cache import Capacity
from headrace.protocol.lora import Adapter
from headrace.protocol.messages import Load
from headrace.protocol.request import Request
from headrace.protocol.speculation import Acceptance
from headrace.protocol.step import StepResult
from headrace.protocol.timing import Steps, Timing
from headrace.scheduling import scheduler, sequence
from headrace.serving import metrics
from headrace.serving.monitoring.monitor import Monitor
from tests.serving.fixtures import NAME


def dispatcher(load=None, **settings):
    return SimpleNamespace(
        load=load or Load(),
        capacity=Capacity(8, 16, 128, 4, 128),
        config=EngineConfig(model="m", **settings),
        engine=SimpleNamespace(replicas=[], resumed=0),
    )


def job(n=1, **fields):
    return SimpleNamespace(requests=[Request(i, [7] * 3, 9, **fields) for i in range(n)])


def output(*deltas):
    return RequestOutput("r", None, [7] * 3, outputs=list(deltas))


def samples(collector):
    return {
        (sample.name.removeprefix("vllm:"), *list(sample.labels.values())[1:]): sample.value
        for family in collector.collect()
        for sample in family.samples
    }


def test_latencies_are_per_token_and_a_failed_answer_counts_as_an_error(monkeypatch):
    clock = iter([2.0, 5.0, 6.0])
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=clock.__next__))
    collector = metrics.Metrics("m", dispatcher())
    first = CompletionOutput(0, token_ids=[1], timing=Timing(queue=0.5, prefill=1.25))
    rest = CompletionOutput(0, token_ids=[2, 3, 4], finish_reason="stop")
    with pytest.raises(EngineError), collector.observe(job(n=2), arrived=0.0) as record:
        for delta in (first, rest):
            record(output(delta))
        raise EngineError

    expected = {
        ("time_to_first_token_seconds_sum",): 2,
        ("inter_token_latency_seconds_bucket", "0.6"): 0,
        ("inter_token_latency_seconds_bucket", "1.0"): 3,
        ("inter_token_latency_seconds_sum",): 3,
        ("e2e_request_latency_seconds_sum",): 5,
        ("request_queue_time_seconds_sum",): 0.5,
        ("request_prefill_time_seconds_sum",): 1.25,
        ("request_decode_time_seconds_sum",): 3,
        ("request_inference_time_seconds_sum",): 4.25,
        ("request_time_per_output_token_seconds_sum",): 1,
        ("request_prompt_tokens_sum",): 3,
        ("request_generation_tokens_bucket", "2.0"): 0,
        ("request_generation_tokens_bucket", "5.0"): 1,
        ("request_max_num_generation_tokens_sum",): 4,
        ("request_params_max_tokens_sum",): 9,
        ("request_params_n_sum",): 2,
        ("request_success_total", "stop"): 1,
        ("request_success_total", "error"): 1,
    }
    found = samples(collector)
    assert {key: found[key] for key in expected} == expected


def test_the_scheduler_tells_waiting_for_a_slot_from_computing_the_prompt(monkeypatch):
    clock = SimpleNamespace(now=0)
    for module in (scheduler, sequence):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    one_slot = scheduler.Scheduler(Capacity(8, 16, 128, 1, max_num_batched_tokens=4))
    one_slot.add(Request(0, [1] * 4, max_tokens=2))
    one_slot.add(Request(1, [2] * 11, max_tokens=1))
    updates = []
    for sampled in ([5], [5], [], [], [5]):  # each step takes a second
        assert one_slot.plan()
        clock.now += 1
        updates += one_slot.confirm(StepResult([sampled]))
    assert [update.timing for update in updates] == [Timing(0, 1), None, Timing(2, 3)]
    found = samples(metrics.Metrics("m", dispatcher(one_slot.load)))
    sizes = [found["iteration_tokens_total_bucket", top] for top in ("1.0", "2.0", "4.0", "+Inf")]
    assert (sizes, found["iteration_tokens_total_sum",]) == ([1, 1, 5, 5], 16)


def test_a_step_of_any_size_has_a_bucket():
    assert Steps().plus(2**16).plus(2**16 + 1).plus(2**30).by_size[-3:] == (0, 1, 2)


def test_a_real_engines_phases_lie_within_the_whole(toy_server):
    def read():
        names = ["request_queue_time", "request_prefill_time", "request_decode_time"]
        return [
            toy_server.metric(f"{name}_seconds_sum") for name in [*names, "e2e_request_latency"]
        ]

    before = read()
    toy_server.sdk.completions.create(model=NAME, prompt=[98] * 40, max_tokens=30)
    queue, prefill, decode, whole = (now - then for now, then in zip(read(), before, strict=True))
    assert queue > 0 and prefill > 0 and decode >= 0 and queue + prefill + decode < whole


def test_acceptance_has_the_names_that_dashboards_know():
    load = Load(acceptance=Acceptance(drafts=5, drafted=9, accepted=(4, 2)))
    found = samples(metrics.Metrics("m", dispatcher(load)))
    assert {key: value for key, value in found.items() if "spec_decode" in key[0]} == {
        ("spec_decode_num_drafts_total",): 5,
        ("spec_decode_num_draft_tokens_total",): 9,
        ("spec_decode_num_accepted_tokens_total",): 6,
        ("spec_decode_num_accepted_tokens_per_pos_total", "0"): 4,
        ("spec_decode_num_accepted_tokens_per_pos_total", "1"): 2,
    }


def test_adapters_are_listed_while_their_requests_wait_and_run():
    def listed():
        (labels,) = (key[1:] for key in samples(collector) if key[0] == "lora_requests_info")
        return labels

    collector = metrics.Metrics("m", dispatcher(enable_lora=True, max_loras=3))
    collector.adapters = {name: Adapter(b"same files", "") for name in ("sql", "law", "idle")}
    with (
        collector.observe(job(adapter=collector.adapters["sql"]), 0.0) as record,
        collector.observe(job(adapter=collector.adapters["law"]), 0.0),
    ):
        assert listed() == ("3", "", "law,sql")
        record(output(CompletionOutput(0, token_ids=[1])))
        assert listed() == ("3", "sql", "law")
    assert listed() == ("3", "", "")


def test_models_share_one_scrape_and_keep_their_counts_while_stopped():
    monitor = Monitor(ServerConfig())
    for name, tokens in ("a", [1]), ('b "2"', [1, 2]):
        with monitor.watch(name, dispatcher()).observe(job(), 0.0) as record:
            record(output(CompletionOutput(0, token_ids=tokens, finish_reason="stop")))
    monitor.watch("a", None)
    families = list(text_string_to_metric_families(monitor.scrape().decode()))
    found = {f.name: {s.labels["model_name"]: s.value for s in f.samples} for f in families}
    assert len(found) == len(families)
    assert found["vllm:generation_tokens"] == {"a": 1, 'b "2"': 2}
    assert found["vllm:num_requests_running"] == {'b "2"': 0}


def test_the_manual_lists_every_metric_and_the_dashboard_reads_no_other(toy_server):
    root, name = Path(__file__).parents[2], r"(?:vllm|headrace):\w+"
    served = set(re.findall(f"# TYPE ({name})", toy_server.http.get("/metrics").text))
    manual = "".join(page.read_text() for page in root.glob("docs/*.md"))
    assert served - set(re.findall(name, manual)) == set()
    read = re.findall(name, (root / "deploy/grafana/dashboard.json").read_text())
    families = {re.sub("_(bucket|sum|count)$", "", each) for each in read}
    assert all("spec_decode" in each for each in families - served)
