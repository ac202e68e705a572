"""Merges the metrics of a `serve`'s processes into what one process would have shown."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from operator import add

from prometheus_client.core import Metric
from prometheus_client.samples import Sample


def _combiner(metric: Metric) -> Callable[[float, float], float]:
    if metric.name == "process_start_time_seconds":
        return min
    # Our own gauges describe the region, and a process that does not know one has it at 0.
    return max if metric.type == "gauge" and not metric.name.startswith("process_") else add


class Merged:
    """A Prometheus collector over the metrics that several processes have collected."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        families: dict[str, tuple[Metric, dict[object, Sample]]] = {}
        for metric in self._metrics:
            _, samples = families.setdefault(metric.name, (metric, {}))
            combine = _combiner(metric)
            for sample in metric.samples:
                key = sample.name, *sorted(sample.labels.items())
                if earlier := samples.get(key):
                    samples[key] = earlier._replace(value=combine(earlier.value, sample.value))
                else:
                    samples[key] = sample
        for first, samples in families.values():
            merged = copy(first)
            merged.samples = list(samples.values())
            yield merged
