"""What recording costs the program: alternating pairs of untraced and traced runs."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gilmon
from benchmarks import workloads
from benchmarks.harness import Rows, apart, median_within, ratios, spread
from gilmon.record.extension import native
from gilmon.record.recorder import recorder
from gilmon.record.spooling import Spooling
from gilmon.spool.folder import SpoolFolder
from gilmon.spool.reader import Spool


def pairs(workload: str, count: int, tool: str = "gil") -> list[list[float]]:
    work = getattr(workloads, workload)
    workloads.add_idle_thread()
    work()

    def traced() -> float:
        with gilmon.trace(profiler=None, calls=tool == "calls") as t:
            seconds = float(work())
        if t.report().to_dict()["dropped_events"]:
            raise RuntimeError("events were dropped")
        return seconds

    traced()
    # Each goes first in half of the pairs.
    return [[work(), traced()] if i % 2 else [traced(), work()][::-1] for i in range(count)]


def _own_threads_seconds() -> float:
    total_ns = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # One of the workload's, which has just ended.
            if (thread / "comm").read_text().startswith("gilmon-"):
                total_ns += int((thread / "schedstat").read_text().split()[0])
    return total_ns / 1e9


def close_pairs(workload: str, count: int) -> list[list[float]]:
    """Untraced, recorded, and the share of a core that gilmon's threads took. No trace is written,
    so the two halves of a pair lie close together and the machine's speed drifts less."""
    work = getattr(workloads, workload)
    workloads.add_idle_thread()

    def untraced() -> list[float]:
        work()
        return [work()]

    def recorded() -> list[float]:
        with recorder.use(lambda: None):
            spooling = Spooling(SpoolFolder.create(Path("pair").absolute()), "benchmark")
            work()
            native.flush()  # As in a longer run, the writer has then seen how quick the work is.
            before, began = _own_threads_seconds(), time.perf_counter()
            seconds = work()
            share = (_own_threads_seconds() - before) / (time.perf_counter() - began)
            spooling.close()
        dropped = Spool(spooling.path).dropped
        spooling.folder.remove()
        if dropped:
            raise RuntimeError("events were dropped")
        return [seconds, share]

    rows = []
    for index in range(count):
        first, second = (untraced, recorded)[:: 1 if index % 2 else -1]
        rows.append([value for half in sorted((first(), second()), key=len) for value in half])
    return rows


def on_one_core(count: int) -> list[list[float]]:
    @contextlib.contextmanager
    def neighbour() -> Iterator[None]:
        program = "import time\nwhile True: time.sleep(0.01)"
        with subprocess.Popen([sys.executable, "-S", "-c", program]) as process:
            yield
            process.kill()

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tools = [neighbour, lambda: gilmon.trace(profiler=None)]
    return workloads.in_turns(workloads.contended_training, tools, count)


def beside_the_profiler(count: int) -> list[list[float]]:
    import torch

    return workloads.in_turns(
        workloads.brief_training, [torch.profiler.profile, gilmon.trace], count
    )


def second_thread() -> list[float]:
    """A process cannot go back to one thread, so the runs cannot alternate. The fastest of each
    kind is the least affected by drift."""
    alone = min(workloads.bare_release() for _ in range(15))
    workloads.add_idle_thread()
    return [min(workloads.bare_release() for _ in range(15)) - alone]


def starts() -> list[float]:
    times = []
    for _ in range(2):
        tracing, began = gilmon.trace(), time.perf_counter()
        tracing.start()
        times.append(time.perf_counter() - began)
        tracing.stop()
    return times


def endings(count: int) -> list[list[float]]:
    """torch's stop, export and freeing of its events, and the rest of gilmon's stop(), after
    small transformer steps."""
    import torch

    spent, stop = [0.0], native.stop_profiler

    def timed(*arguments: Any) -> bool:
        spent[0] -= time.perf_counter()
        stopped = stop(*arguments)
        spent[0] += time.perf_counter()
        return stopped

    vars(native)["stop_profiler"] = timed
    model, results = torch.nn.TransformerEncoderLayer(32, 2, 64), []
    for _ in range(count):
        with gilmon.trace() as t:
            for _ in range(150):
                model(torch.ones(8, 2, 32)).sum().backward()
                t.step()
            spent[0], began = 0, time.perf_counter()
        results.append([spent[0], time.perf_counter() - began - spent[0]])
    return results


def _size(seconds: float) -> str:
    return f"{seconds * 1e9:.0f} ns" if seconds < 1e-5 else f"{seconds * 1e3:.1f} ms"


def run(folder: Path) -> Rows:
    def ratio(workload: str, count: int, tool: str = "gil") -> tuple[str, str]:
        measured = apart(folder, pairs, workload, count, tool).json
        return _size(statistics.median(pair[0] for pair in measured)), median_within(
            ratios(measured), "x", 3
        )

    for title, workload, count in (
        ("Python call loop", "call_loop", 101),
        ("One bare release and acquire", "bare_release", 101),
        ("An uncontended `with lock:`", "with_lock", 401),
        ("A round trip through two queues", "queue_round_trip", 151),
        ("`os.write`, one thread", "writes", 151),
        ("`os.write`, four threads", "writes_on_four_threads", 151),
        ("Training step, loading in process", "brief_training", 301),
        ("The same with a holder", "contended_training", 301),
    ):
        plain, recorded, shares = zip(
            *apart(folder, close_pairs, workload, count).json, strict=True
        )
        both = list(zip(plain, recorded, strict=True))
        cost = median_within(ratios(both), "x", 3)
        if workload in ("bare_release", "with_lock"):
            cost = median_within([1e9 * (second - first) for first, second in both], " ns added", 1)
        own = f"{100 * statistics.mean(shares):.1f}% of a core"
        yield title, _size(statistics.median(plain)), cost, own
    yield "Training step with a worker", *ratio("training", 61)
    yield "The same with a holder", *ratio("contended_loading", 61)
    rows = apart(folder, on_one_core, 21).json
    for title, column in (("a process that wakes every 10 ms", 1), ("gilmon", 2)):
        costs = ratios([(row[0], row[column]) for row in rows])
        yield f"A holder on the same core, and {title}", "", median_within(costs, "x", 2)
    yield "The victim's wait", *ratio("victims_wait", 11)
    first, later = zip(
        *([1e3 * s for s in apart(folder, starts).json] for _ in range(7)), strict=True
    )
    yield "`start()`, first in a process", "", spread(first, " ms", 1)
    yield "`start()`, later", "", spread(later, " ms", 1)
    ended = apart(folder, endings, 7).json
    torchs = f"{statistics.median(pair[0] for pair in ended):.2f} s"
    yield "Our work at the end, against torch's", torchs, spread(ratios(ended))
    rows = apart(folder, beside_the_profiler, 90).json
    for title, column in (("torch.profiler alone", 1), ("default (both)", 2)):
        costs = ratios([(row[0], row[column]) for row in rows])
        yield f"Training step, {title}", "", median_within(costs, "x", 3)
    reads = [1e9 * seconds for seconds in apart(folder, workloads.clock_reads).json]
    yield "The two clock reads of a release and acquire", "", spread(reads, " ns", 1)
    yield "Python call loop, `calls=True`", *ratio("call_loop", 3, "calls")
    thread = [1e9 * apart(folder, second_thread).json[0] for _ in range(9)]
    yield "A second thread, for each release and acquire", "", spread(thread, " ns", 1)
