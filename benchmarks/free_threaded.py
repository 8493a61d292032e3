"""What recording costs with the GIL off, and the step that an ordinary build foretells for such a
build against the real one. docs/contributing.md says which two interpreters it needs."""

import json
import os
import statistics
from pathlib import Path

import gilmon
from benchmarks.harness import ROOT, Rows, execute, median_within, ratios, spread

_ORDINARY = os.environ.get("GILMON_BENCH_PYTHON")
_FREE = os.environ.get("GILMON_BENCH_FREE_PYTHON")
_REPEATS = 3
_CASES = "busy_thread", "long_call", "long_call_and_collections", "collections", "slow_producer"


def _overhead(folder: Path) -> Rows:
    yield "With the GIL off", "Recorded / untraced"
    for title, workload in (
        ("Two threads in a Python call loop", "parallel_loop"),
        ("Two threads that append to one deque", "shared_deque"),
    ):
        program = f"from benchmarks.overhead import *; print(close_pairs({workload!r}, 101))"
        rows = json.loads(execute(folder, _FREE, "-c", program).output)
        yield title, median_within(ratios([row[:2] for row in rows]), "x", 3)


def run(folder: Path) -> Rows:
    if not (_ORDINARY and _FREE):
        yield ("Skipped: GILMON_BENCH_PYTHON and GILMON_BENCH_FREE_PYTHON are not both set.",)
        return
    yield from _overhead(folder)
    yield "Program", "Step with the GIL", "Foretold", "Free-threaded", "Foretold / real"
    cases = ROOT / "benchmarks/free_threaded_cases.py"
    programs = {f"`{case}`": (cases, case) for case in _CASES}
    for title, program in {
        **{f"`{name}.py`": (ROOT / f"examples/{name}.py",) for name in ("train", "prefetch")},
        **programs,
    }.items():
        rows = []
        for _ in range(_REPEATS):
            reports = []
            # torch's optimizers import triton, which would turn the GIL on.
            for command in ([_ORDINARY], [_FREE, "-X", "gil=0"]):
                execute(folder, *command, *program)
                reports.append(gilmon.load(folder / "trace.json").to_dict())
            before, after = (report["step_summary"]["mean_ms"] for report in reports)
            rows.append((before, reports[0]["estimates"]["step_free_threaded_ms"], after))
        medians = (f"{statistics.median(column):.1f} ms" for column in zip(*rows, strict=True))
        yield title, *medians, spread([guess / after for _, guess, after in rows])
