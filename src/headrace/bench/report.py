"""What was seen of each request, and the figures that sum it up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from msgspec import Struct

SWEEP_HEADER = (
    "   Offered    Served    Output    First token (ms)    Inter-token (ms) Late (ms)    Prefix\n"
    "     req/s     req/s  tokens/s       p50       p99       p50       p99       p99      hits"
    "    Failed"
)


@dataclass(slots=True)
class Trace:
    """One request. Times are those of `time.perf_counter`."""

    sent: float  # when it was due to be
    prompt_tokens: int
    chunk_times: list[float] = field(default_factory=list)
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not tell
    error: str | None = None
    lag: float = 0.0  # how much later than that it left
    answer: list[int] | None = None  # a list asks for the tokens, which a later turn repeats


class Spread(Struct):
    """In milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float


class Report(Struct):
    """Tokens and latencies are those of the requests that completed."""

    completed: int
    failed: int
    first_error: str | None
    duration_s: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    ttft_ms: Spread | None
    itl_ms: Spread | None  # between chunks, which may hold several tokens each
    tpot_ms: Spread | None  # a request's mean time for each token after its first
    e2e_ms: Spread | None
    request_rate: float | None = None  # offered; None if all were sent at once
    prefix_hit_rate: float | None = None
    ideal_prefix_hit_rate: float = 0.0  # of all the requests, failed ones too
    send_lag_ms: Spread | None = None

    def table(self) -> str:
        hits = []
        if self.ideal_prefix_hit_rate:
            hits = [
                f"Prefix hits {_percent(self.prefix_hit_rate)} of input tokens, "
                f"where {self.ideal_prefix_hit_rate:.1%} repeat an earlier request"
            ]
        lines = [
            f"Requests    {self.completed} completed, {self.failed} failed, "
            f"in {self.duration_s:.2f} s",
            f"Tokens      {self.input_tokens:,} in ({self.cached_tokens:,} cached), "
            f"{self.output_tokens:,} out",
            *hits,
            f"Throughput  {self.requests_per_s:,.2f} requests/s, "
            f"{self.output_tokens_per_s:,.1f} output tokens/s, "
            f"{self.total_tokens_per_s:,.1f} total tokens/s",
            "",
            f"{'Latency (ms)':<18}" + "".join(f"{name:>11}" for name in Spread.__struct_fields__),
        ]
        for label, spread in [
            ("First token", self.ttft_ms),
            ("Inter-token", self.itl_ms),
            ("Per output token", self.tpot_ms),
            ("End to end", self.e2e_ms),
            ("Sent late by", self.send_lag_ms),
        ]:
            if spread:
                figures = spread.mean, spread.p50, spread.p90, spread.p99
                lines.append(f"{label:<18}" + "".join(f"{ms:>11,.1f}" for ms in figures))
        return "\n".join(lines)

    def row(self) -> str:
        """One run of a sweep, under SWEEP_HEADER."""
        latencies = [
            f"{getattr(spread, rank):,.1f}" if spread else "-"
            for spread in (self.ttft_ms, self.itl_ms)
            for rank in ("p50", "p99")
        ]
        cells = [
            f"{self.request_rate or math.inf:g}",
            f"{self.requests_per_s:,.2f}",
            f"{self.output_tokens_per_s:,.0f}",
            *latencies,
            f"{self.send_lag_ms.p99:,.1f}" if self.send_lag_ms else "-",
            _percent(self.prefix_hit_rate),
            str(self.failed),
        ]
        return "".join(f"{cell:>10}" for cell in cells)


def summarize(
    traces: Sequence[Trace], duration: float, rate: float | None = None, repeated_tokens: int = 0
) -> Report:
    done = [trace for trace in traces if trace.error is None]
    input_tokens = sum(trace.prompt_tokens for trace in done)
    output_tokens = sum(trace.output_tokens for trace in done)
    cached = [trace.cached_tokens for trace in done if trace.cached_tokens is not None]
    return Report(
        completed=len(done),
        failed=len(traces) - len(done),
        first_error=next((trace.error for trace in traces if trace.error is not None), None),
        duration_s=duration,
        input_tokens=input_tokens,
        cached_tokens=sum(cached),
        output_tokens=output_tokens,
        requests_per_s=len(done) / duration,
        output_tokens_per_s=output_tokens / duration,
        total_tokens_per_s=(input_tokens + output_tokens) / duration,
        ttft_ms=_spread([trace.chunk_times[0] - trace.sent for trace in done]),
        itl_ms=_spread([b - a for trace in done for a, b in pairwise(trace.chunk_times)]),
        tpot_ms=_spread(
            [
                (trace.chunk_times[-1] - trace.chunk_times[0]) / (trace.output_tokens - 1)
                for trace in done
                if trace.output_tokens > 1
            ]
        ),
        e2e_ms=_spread([trace.chunk_times[-1] - trace.sent for trace in done]),
        request_rate=rate,
        prefix_hit_rate=sum(cached) / input_tokens if cached else None,
        ideal_prefix_hit_rate=repeated_tokens / sum(trace.prompt_tokens for trace in traces),
        send_lag_ms=_spread([trace.lag for trace in done]),
    )


def _percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.1%}"


def _spread(seconds: list[float]) -> Spread | None:
    """Percentiles by nearest rank, so that each is a time that was really seen."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    ranks = (-(-percent * len(ordered) // 100) for percent in (50, 90, 99))
    return Spread(1000 * fmean(ordered), *(1000 * ordered[rank - 1] for rank in ranks))
