from types import SimpleNamespace

import pytest

from headrace.errors import EngineError
from headrace.frontend.outputs import CompletionOutput, RequestOutput
from headrace.protocol.messages import Load
from headrace.protocol.speculation import Acceptance
from headrace.serving import metrics


def test_latencies_are_per_token_and_a_failed_answer_counts_as_an_error(monkeypatch):
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=iter([2.0, 5.0]).__next__))
    dispatcher = SimpleNamespace(load=Load(), capacity=SimpleNamespace(num_pages=1))
    collector, job = metrics.Metrics("m", dispatcher), SimpleNamespace(requests=[None, None])
    first = CompletionOutput(0, token_ids=[1])
    rest = CompletionOutput(0, token_ids=[2, 3, 4], finish_reason="stop")
    with pytest.raises(EngineError), collector.observe(job, arrived=0.0) as record:
        for delta in (first, rest):
            record(RequestOutput("r", None, [7], outputs=[delta]))
        raise EngineError

    found = {
        (sample.name.removeprefix("vllm:"), *list(sample.labels.values())[1:]): sample.value
        for family in collector.collect()
        for sample in family.samples
    }
    expected = {
        ("time_to_first_token_seconds_sum",): 2,
        ("inter_token_latency_seconds_bucket", "0.6"): 0,
        ("inter_token_latency_seconds_bucket", "1.0"): 3,
        ("inter_token_latency_seconds_sum",): 3,
        ("e2e_request_latency_seconds_sum",): 5,
        ("request_success_total", "stop"): 1,
        ("request_success_total", "error"): 1,
    }
    assert {key: found[key] for key in expected} == expected


def test_acceptance_has_the_names_that_dashboards_know():
    load = Load(acceptance=Acceptance(drafts=5, drafted=9, accepted=(4, 2)))
    dispatcher = SimpleNamespace(load=load, capacity=SimpleNamespace(num_pages=1))
    found = {
        (sample.name.removeprefix("vllm:spec_decode_"), sample.labels.get("position")): sample.value
        for family in metrics.Metrics("m", dispatcher).collect()
        for sample in family.samples
        if "spec_decode" in sample.name
    }
    assert found == {
        ("num_drafts_total", None): 5,
        ("num_draft_tokens_total", None): 9,
        ("num_accepted_tokens_total", None): 6,
        ("num_accepted_tokens_per_pos_total", "0"): 4,
        ("num_accepted_tokens_per_pos_total", "1"): 2,
    }
