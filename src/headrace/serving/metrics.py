"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers work unchanged."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from headrace.frontend.dispatcher import Dispatcher
from headrace.frontend.gate import Job
from headrace.frontend.outputs import RequestOutput
from headrace.protocol.speculation import Acceptance

# From a step of a small model on a GPU to a long wait in the queue.
BOUNDS = [ms * 10**decade / 1000 for decade in range(6) for ms in (1, 1.5, 2.5, 4, 6)]


class Histogram:
    """prometheus-client's own takes two locks and walks its buckets: too dear for every token."""

    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += times
        self.total += seconds * times

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, BOUNDS), "+Inf"], accumulate(self._counts), strict=True))


class Metrics(Collector):
    """Written and read on the event loop alone. Each of a request's n answers counts as one."""

    def __init__(self, model_name: str, dispatcher: Dispatcher) -> None:
        self._model_name, self._dispatcher = model_name, dispatcher
        self._prompt_tokens = self._generated_tokens = 0
        self._endings = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})
        self._first_token, self._between_tokens = Histogram(), Histogram()
        self._end_to_end = Histogram()

    @contextmanager
    def observe(self, job: Job, arrived: float) -> Iterator[Callable[[RequestOutput], None]]:
        last_seen: dict[int, float] = {}
        unfinished = len(job.requests)

        def record(output: RequestOutput) -> None:
            nonlocal unfinished
            now = time.monotonic()
            if not last_seen:
                self._prompt_tokens += len(output.prompt_token_ids)
            for delta in output.outputs:
                count = len(delta.token_ids)
                self._generated_tokens += count
                if delta.index not in last_seen:
                    self._first_token.add(now - arrived)
                elif count:
                    self._between_tokens.add((now - last_seen[delta.index]) / count, count)
                last_seen[delta.index] = now
                if delta.finish_reason:
                    unfinished -= 1
                    self._endings[delta.finish_reason] += 1
                    self._end_to_end.add(now - arrived)

        ending = "abort"
        try:
            yield record
        except Exception:  # a client that leaves cancels its task, which is not an Exception
            ending = "error"
            raise
        finally:
            self._endings[ending] += unfinished

    def collect(self) -> Iterator[Metric]:
        labels, model = ["model_name"], [self._model_name]
        load, capacity = self._dispatcher.load, self._dispatcher.capacity
        cache_usage = load.pages_in_use / capacity.num_pages

        for name, text, level in [
            ("num_requests_running", "Requests that hold KV pages.", load.running),
            ("num_requests_waiting", "Requests in the queue.", load.waiting),
            ("kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", cache_usage),
        ]:
            gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=labels)
            gauge.add_metric(model, level)
            yield gauge

        for name, text, total in [
            ("num_preemptions", "Times that a request lost its pages.", load.preemptions),
            ("prefix_cache_queries", "Prompt tokens looked up in the cache.", load.prefix_queries),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", load.prefix_hits),
            ("prompt_tokens", "Prompt tokens read, cached or not.", self._prompt_tokens),
            ("generation_tokens", "Tokens generated.", self._generated_tokens),
        ]:
            counter = CounterMetricFamily(f"vllm:{name}", text, labels=labels)
            counter.add_metric(model, total)
            yield counter

        if load.acceptance:
            yield from _speculation(load.acceptance, self._model_name)

        if traffic := load.traffic:
            for name, text, total in [
                ("vllm:external_prefix_cache_hits", "Tokens fetched.", traffic.tokens),
                ("headrace:encodings_received", "Images that peers encoded.", traffic.encodings),
                ("headrace:kv_transfer_failures", "Fetches that failed.", traffic.failures),
            ]:
                counter = CounterMetricFamily(name, text, labels=labels)
                counter.add_metric(model, total)
                yield counter

        endings = CounterMetricFamily(
            "vllm:request_success", "Answers that have ended.", labels=[*labels, "finished_reason"]
        )
        for reason, total in self._endings.items():
            endings.add_metric([*model, reason], total)
        yield endings

        for name, text, histogram in [
            ("time_to_first_token", "From arrival to the first token.", self._first_token),
            ("inter_token_latency", "From one token to the next.", self._between_tokens),
            ("e2e_request_latency", "From arrival to the last token.", self._end_to_end),
        ]:
            family = HistogramMetricFamily(f"vllm:{name}_seconds", text, labels=labels)
            family.add_metric(model, histogram.buckets(), histogram.total)
            yield family


def _speculation(acceptance: Acceptance, model: str) -> Iterator[Metric]:
    for name, text, total in [
        ("drafts", "Drafts that were verified.", acceptance.drafts),
        ("draft_tokens", "Tokens in those drafts.", acceptance.drafted),
        ("accepted_tokens", "Draft tokens that were accepted.", sum(acceptance.accepted)),
    ]:
        counter = CounterMetricFamily(f"vllm:spec_decode_num_{name}", text, labels=["model_name"])
        counter.add_metric([model], total)
        yield counter
    by_place = CounterMetricFamily(
        "vllm:spec_decode_num_accepted_tokens_per_pos",
        "Accepted tokens, by their place in a draft.",
        labels=["model_name", "position"],
    )
    for place, total in enumerate(acceptance.accepted):
        by_place.add_metric([model, str(place)], total)
    yield by_place
