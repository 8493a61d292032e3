"""What recording costs an event loop, and what a monitor and its totals cost."""

import statistics
import time
from pathlib import Path

import gilmon
from benchmarks import workloads
from benchmarks.harness import Rows, apart, median_within, ratios, spread
from benchmarks.overhead import close_pairs
from gilmon.record.extension import native

_PAIRS = 101


def monitored_pairs(workload: str, count: int) -> list[list[float]]:
    work = getattr(workloads, workload)
    workloads.add_idle_thread()

    def timed(is_monitored: bool) -> float:
        monitor = gilmon.monitor(threshold=None) if is_monitored else None
        work()
        if monitor:
            native.flush()  # See `close_pairs`.
        seconds = float(work())
        if monitor:
            monitor.stop()
        return seconds

    return [
        [timed(False), timed(True)] if i % 2 else [timed(True), timed(False)][::-1]
        for i in range(count)
    ]


def readings() -> list[float]:
    """The CPU milliseconds of each call but the first, once a second in contended training."""
    spent = []
    with gilmon.monitor(threshold=None) as monitor, workloads.holder(2000, 0.002):
        for _ in range(21):
            workloads.training(0, 80)
            began = time.thread_time()
            monitor.totals()
            spent.append(1e3 * (time.thread_time() - began))
    return spent[1:]


def run(folder: Path) -> Rows:
    for title, workload in (
        ("An empty turn of asyncio's loop", "asyncio_turns"),
        ("An empty turn of uvloop's", "uvloop_turns"),
        ("A request and its reply on loopback, with asyncio", "asyncio_echoes"),
    ):
        measured = apart(folder, close_pairs, workload, _PAIRS).json
        yield (
            title,
            f"{1e6 * statistics.median(row[0] for row in measured):.1f} µs",
            median_within(ratios([row[:2] for row in measured]), "x", 3),
            f"{statistics.median(row[2] for row in measured):.1%}",
        )
    for title, workload, count in (
        ("Training step", "brief_training", 301),
        ("`os.write` loop", "writes", _PAIRS),
    ):
        measured = apart(folder, monitored_pairs, workload, count).json
        yield f"{title}, with a monitor", median_within(ratios(measured), "x", 3)
    yield "One call of `totals()`", spread(apart(folder, readings).json, " ms", 1)
