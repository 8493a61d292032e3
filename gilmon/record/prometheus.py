"""A monitor's totals as Prometheus metrics."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from gilmon.errors import GilmonError


def _counter(name: str, text: str, labels: list[str], rows: Iterable[tuple[Any, ...]]) -> Metric:
    family = CounterMetricFamily(name, text, labels=labels)
    seconds: dict[tuple[str, ...], float] = defaultdict(float)
    for thread, *others, milliseconds in rows:
        # The threads of a pool share one series.
        seconds[(re.sub(r"\d+", "N", thread), *others)] += milliseconds / 1000
    for values, total in seconds.items():
        family.add_metric(values, total)
    return family


class Collector:
    def __init__(self, read_totals: Callable[[], dict[str, Any]]) -> None:
        self._read_totals = read_totals

    def collect(self) -> Iterator[Metric]:
        try:
            totals = self._read_totals()
        except GilmonError:  # The monitor has stopped, which must not fail the other metrics.
            return
        waited = ((thread["name"], thread["waited_ms"]) for thread in totals["threads"])
        yield _counter("gil_waited_seconds", "Time waiting for the GIL", ["thread"], waited)
        caused = (
            (
                h["thread"],
                f"{h['file']}:{h['line']}" if h["file"] else h["cause"],
                h["caused_wait_ms"],
            )
            for h in totals["holders"]
        )
        yield _counter("gil_caused_seconds", "Wait caused by a line", ["thread", "line"], caused)
        buckets = [(str(b["le_ms"] / 1000), b["count"]) for b in totals["wait_histogram"]]
        buckets[-1] = "+Inf", buckets[-1][1]
        text = "Waits of the thread that made the monitor"
        yield HistogramMetricFamily("gil_wait_seconds", text, buckets, totals["waited_ms"] / 1000)
