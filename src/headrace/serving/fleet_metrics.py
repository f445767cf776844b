"""Prometheus metrics of replicas and restarts, for which vLLM has no names."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.frontend.dispatcher import Dispatcher


class FleetMetrics(Collector):
    def __init__(self, model_name: str, dispatcher: Dispatcher) -> None:
        self._model_name, self._dispatcher = model_name, dispatcher

    def collect(self) -> Iterator[Metric]:
        fleet, labels = self._dispatcher.engine, ["model_name", "replica"]
        up = GaugeMetricFamily("headrace:replica_up", "1 while it takes requests.", labels=labels)
        busy = GaugeMetricFamily("headrace:replica_requests", "Open requests.", labels=labels)
        restarts = CounterMetricFamily("headrace:replica_restarts", "Restarts.", labels=labels)
        for replica in fleet.replicas:
            which = [self._model_name, str(replica.index)]
            up.add_metric(which, replica.ready is not None)
            busy.add_metric(which, replica.open)
            restarts.add_metric(which, replica.restarts)
        resumed = CounterMetricFamily(
            "headrace:requests_resumed", "Requests taken from a failed engine.", labels=labels[:1]
        )
        resumed.add_metric([self._model_name], fleet.resumed)
        yield from (up, busy, restarts, resumed)
