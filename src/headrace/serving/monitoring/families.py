"""Prometheus's records, each labelled with one model's name."""

from collections.abc import Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from headrace.serving.monitoring.histogram import Histogram

LABEL = "model_name"


class Families:
    def __init__(self, model_name: str) -> None:
        self._model = model_name

    def gauge(self, name: str, text: str, level: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(name, text, labels=[LABEL, *labels])
        family.add_metric([self._model, *labels.values()], level)
        return family

    def gauges(self, name: str, text: str, label: str, levels: Mapping[str, int]) -> Metric:
        family = GaugeMetricFamily(name, text, labels=[LABEL, label])
        for value, level in levels.items():
            family.add_metric([self._model, value], level)
        return family

    def counter(self, name: str, text: str, total: float) -> Metric:
        family = CounterMetricFamily(name, text, labels=[LABEL])
        family.add_metric([self._model], total)
        return family

    def counters(self, name: str, text: str, label: str, totals: Mapping[str, int]) -> Metric:
        family = CounterMetricFamily(name, text, labels=[LABEL, label])
        for value, total in totals.items():
            family.add_metric([self._model, value], total)
        return family

    def histogram(self, name: str, text: str, histogram: Histogram) -> Metric:
        family = HistogramMetricFamily(name, text, labels=[LABEL])
        family.add_metric([self._model], histogram.buckets(), histogram.total)
        return family
