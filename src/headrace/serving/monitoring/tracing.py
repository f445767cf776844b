"""A span for each job, under vLLM's names. It is made when the job ends, so tokens pay nothing."""

import os
import threading
import time
from importlib import import_module
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headrace import __version__
from headrace.log import request_id
from headrace.serving.monitoring.course import Course
from headrace.serving.monitoring.identity import trace_headers
from headrace.serving.monitoring.otlp import find_exporter

FLUSH_SECONDS = 2
LATENCIES = {
    "e2e": "e2e",
    "first_token": "time_to_first_token",
    "queue": "time_in_queue",
    "prefill": "time_in_model_prefill",
    "decode": "time_in_model_decode",
    "inference": "time_in_model_inference",
}


class Tracing:
    """A thread sends the spans, and drops them if the collector falls behind."""

    def __init__(self, endpoint: str) -> None:
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "headrace"}
        # Not the global provider, which would have other libraries send spans of their own.
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        endpoint = endpoint.replace("grpc://", "http://", 1)  # vLLM's spelling
        exporter = import_module(find_exporter(endpoint)).OTLPSpanExporter(endpoint=endpoint)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("headrace", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def record(self, course: Course) -> str | None:
        """Returns the trace's id, if the span is sampled."""
        seconds, now = course.seconds(), time.time_ns()
        span = self._tracer.start_span(
            "llm_request",
            self._propagator.extract(trace_headers.get({})),
            SpanKind.SERVER,
            start_time=now - round(seconds["e2e"] * 1e9),
        )
        if not span.is_recording():
            return None
        span.set_attributes(_attributes(course))
        span.set_attributes({f"gen_ai.latency.{LATENCIES[k]}": v for k, v in seconds.items()})
        if "error" in course.endings:
            span.set_status(StatusCode.ERROR)
        span.end(now)
        return f"{span.get_span_context().trace_id:032x}"

    def close(self) -> None:
        """Send what is left, but let no dead collector hold up the exit."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)


def _attributes(course: Course) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "request.id": request_id.get(),
        "request.n": len(course.job.requests),
        "response.model": course.adapter or course.model,
        "response.finish_reasons": sorted(set(course.endings)),
        "usage.prompt_tokens": course.prompt_tokens,
        "usage.cached_tokens": course.cached_tokens,
        "usage.completion_tokens": course.generated_tokens,
    }
    for request in course.job.requests[:1]:
        if not request.pooling:
            attributes["request.max_tokens"] = request.max_tokens
            attributes["request.temperature"] = float(request.sampling.temperature)
            attributes["request.top_p"] = float(request.sampling.top_p)
    return {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None}
