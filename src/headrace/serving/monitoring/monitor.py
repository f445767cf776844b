"""One server's metrics, traces and request log, for any number of models."""

import logging
from collections import Counter
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.config.server import ServerConfig
from headrace.frontend.dispatcher import Dispatcher
from headrace.serving.metrics import Metrics
from headrace.serving.monitoring.course import Course

logger = logging.getLogger("headrace.requests")


class Monitor(Collector):
    """Used on the event loop alone."""

    def __init__(self, config: ServerConfig) -> None:
        self._models: dict[str, Metrics] = {}
        self._statuses = Counter[tuple[str, int]]()
        self._logs_requests = config.enable_log_requests
        self._tracing = None
        if config.otlp_traces_endpoint:
            from headrace.serving.monitoring.tracing import Tracing

            self._tracing = Tracing(config.otlp_traces_endpoint)

    def watch(self, model_name: str, dispatcher: Dispatcher | None) -> Metrics:
        """Call it again when the model is stopped, with None, or loaded anew. Its counts go on."""
        if model_name not in self._models:
            self._models[model_name] = Metrics(model_name, dispatcher, self._ended)
        self._models[model_name].dispatcher = dispatcher
        return self._models[model_name]

    def answered(self, route: str, status: int) -> None:
        self._statuses[route, status] += 1
        if status >= 400 and self._logs_requests:
            logger.info("Request refused", extra={"facts": {"route": route, "status": status}})

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}  # the format wants all of a name's samples together
        for metrics in self._models.values():
            for family in metrics.collect():
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from families.values()
        statuses = CounterMetricFamily(
            "headrace:http_requests", "HTTP answers that have begun.", labels=["route", "status"]
        )
        for (route, status), total in self._statuses.items():
            statuses.add_metric([route, str(status)], total)
        yield statuses

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()

    def _ended(self, course: Course) -> None:
        trace_id = self._tracing.record(course) if self._tracing else None
        if self._logs_requests:
            facts = {
                "trace_id": trace_id,
                "model": course.model,
                "adapter": course.adapter,
                "finish_reasons": sorted(set(course.endings)),
                "prompt_tokens": course.prompt_tokens,
                "cached_tokens": course.cached_tokens,
                "generated_tokens": course.generated_tokens,
                **{f"{phase}_seconds": round(span, 4) for phase, span in course.seconds().items()},
            }
            logger.info("Request ended", extra={"facts": facts})
