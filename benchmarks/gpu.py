"""On a real GPU: what the report says that the GIL cost, against the loop's own clock."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gilmon
from benchmarks import overhead, workloads
from benchmarks.harness import Rows, apart, median_within, ratios

_SECONDS = 1.6
_THREADS = "brief holds", "long holds", "Python"
# For each loop, what runs beside it and after how many steps it reads its loss.
_CASES = {
    "small": [*((beside, 1) for beside in _THREADS), ("brief holds", 10), ("hashing", 1)],
    "large": [*((beside, every) for beside in _THREADS for every in (1, 10, 1000)), ("hashing", 1)],
    "convolutions": [(beside, every) for beside in _THREADS for every in (1, 1000)],
    "compiled": [(beside, every) for beside in _THREADS for every in (1, 1000)],
    "graph": [(beside, every) for beside in _THREADS[:2] for every in (1, 10)],
    "pinned": [("labels", 1), ("labels", 1000), ("brief holds", 1)],
}


def mean_step(step: Any, count: int, every: int = 1, mark: Callable[[], object] = tuple) -> float:
    """Returns milliseconds. The GPU has nothing left to do at either end."""
    step().item()
    mark()
    began = time.perf_counter()
    for number in range(1, count + 1):
        loss = step()
        if number % every == 0 or number == count:
            loss.item()
        mark()
    return 1e3 * (time.perf_counter() - began) / count


def measure(loop: str) -> list[list[Any]]:
    from benchmarks.gpu_loops import BESIDE, LOOPS

    step, rows = LOOPS[loop](), []
    mean_step(step, 5)
    count = max(round(1e3 * _SECONDS / mean_step(step, 10), -1), 40)
    for beside, every in _CASES[loop]:
        before = mean_step(step, int(count) // 2, every)
        with BESIDE[beside]():
            mean_step(step, 5)
            with gilmon.trace(f"{loop}-{beside.split()[0]}-{every}.json") as t:
                slowed = mean_step(step, int(count), every, t.step)
        mean_step(step, 5)
        alone = (before + mean_step(step, int(count) // 2, every)) / 2
        report = t.report(steps=(1, None)).to_dict()
        keys = "wait_percent", "lost_at_least_percent", "lost_percent"
        rows.append([beside, every, alone, slowed, *(report[key] for key in keys)])
    return rows


def recording_pairs(loop: str, count: int) -> list[list[float]]:
    from benchmarks.gpu_loops import LOOPS

    step = LOOPS[loop]()
    vars(workloads)["on_a_gpu"] = lambda: mean_step(step, 4)
    return [row[:2] for row in overhead.close_pairs("on_a_gpu", count)]


def run(folder: Path) -> Rows:
    yield "Loop", "Beside it", "Reads its loss", "Alone", "Waited", "Really lost", "Report"
    for loop in _CASES:
        for beside, every, alone, slowed, waited, least, most in apart(folder, measure, loop).json:
            reads = {1: "Each step", 1000: "At the end"}.get(every, f"Every {every} steps")
            said = f"{most:.0f}%" if most - least < 1 else f"{least:.0f}% to {most:.0f}%"
            truth = f"{1 - alone / slowed:.0%}"
            yield loop, beside, reads, f"{alone:.1f} ms", f"{waited:.0f}%", truth, said
    for loop, count in (("small", 151), ("convolutions", 31)):
        cost = median_within(ratios(apart(folder, recording_pairs, loop, count).json), "x", 3)
        yield loop, "Nothing; the cost of recording", "", "", "", "", cost
