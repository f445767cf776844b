"""The metrics that are read off a model's engines at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from headrace.engine.fleet.fleet import Fleet
from headrace.frontend.dispatcher import Dispatcher
from headrace.protocol.speculation import Acceptance
from headrace.protocol.timing import Steps
from headrace.serving.monitoring.families import Families
from headrace.serving.monitoring.histogram import Histogram


def engine_metrics(dispatcher: Dispatcher, new: Families) -> Iterator[Metric]:
    load, capacity = dispatcher.load, dispatcher.capacity
    for name, text, level in [
        ("num_requests_running", "Requests that hold KV pages.", load.running),
        ("num_requests_waiting", "Requests in the queue.", load.waiting),
        ("kv_cache_usage_perc", "KV pages in use, 0 to 1.", load.pages_in_use / capacity.num_pages),
    ]:
        yield new.gauge(f"vllm:{name}", text, level)
    yield new.gauge(
        "vllm:cache_config_info",
        "The KV cache's shape, in labels.",
        1,
        block_size=str(capacity.page_size),
        num_gpu_blocks=str(capacity.num_pages),
        enable_prefix_caching=str(dispatcher.config.enable_prefix_caching),
    )

    totals = [
        ("vllm:num_preemptions", "Times that a request lost its pages.", load.preemptions),
        ("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.", load.prefix_queries),
        ("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", load.prefix_hits),
    ]
    if traffic := load.traffic:
        totals += [
            ("vllm:external_prefix_cache_hits", "Tokens fetched.", traffic.tokens),
            ("headrace:encodings_received", "Images that peers encoded.", traffic.encodings),
            ("headrace:kv_transfer_failures", "Fetches that failed.", traffic.failures),
        ]
    for name, text, total in totals:
        yield new.counter(name, text, total)

    yield new.histogram("vllm:iteration_tokens_total", "Tokens in a step.", _sizes(load.steps))
    if load.acceptance:
        yield from _speculation(load.acceptance, new)
    yield from _replicas(dispatcher.engine, new)


def _replicas(fleet: Fleet, new: Families) -> Iterator[Metric]:
    """vLLM has no names for these."""
    replicas = [(str(replica.index), replica) for replica in fleet.replicas]
    up = {index: replica.ready is not None for index, replica in replicas}
    yield new.gauges("headrace:replica_up", "1 while it takes requests.", "replica", up)
    requests = {index: replica.open for index, replica in replicas}
    yield new.gauges("headrace:replica_requests", "Open requests.", "replica", requests)
    restarts = {index: replica.restarts for index, replica in replicas}
    yield new.counters("headrace:replica_restarts", "Restarts.", "replica", restarts)
    yield new.counter(
        "headrace:requests_resumed", "Requests taken from a failed engine.", fleet.resumed
    )


def _sizes(steps: Steps) -> Histogram:
    sizes = Histogram([2.0**power for power in range(len(steps.by_size) - 1)])
    sizes.counts, sizes.total = list(steps.by_size), steps.tokens
    return sizes


def _speculation(acceptance: Acceptance, new: Families) -> Iterator[Metric]:
    for name, text, total in [
        ("drafts", "Drafts that were verified.", acceptance.drafts),
        ("draft_tokens", "Tokens in those drafts.", acceptance.drafted),
        ("accepted_tokens", "Draft tokens that were accepted.", sum(acceptance.accepted)),
    ]:
        yield new.counter(f"vllm:spec_decode_num_{name}", text, total)
    yield new.counters(
        "vllm:spec_decode_num_accepted_tokens_per_pos",
        "Accepted tokens, by their place in a draft.",
        "position",
        {str(place): total for place, total in enumerate(acceptance.accepted)},
    )
