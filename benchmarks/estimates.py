"""The step that the report expects with the top holder fixed, against really fixing it."""

import statistics
from pathlib import Path

import gilmon
from benchmarks.harness import ROOT, Rows, python, spread

_REPEATS = 7


def run(folder: Path) -> Rows:
    yield "Example", "Step before", "Estimate", "Step after the fix", "Estimate / real"
    for example in ("train", "checkpoint", "pin_memory", "prefetch"):
        rows = []
        for _ in range(_REPEATS):
            reports = []
            for options in ([], ["--fixed"]):
                python(folder, ROOT / "examples" / f"{example}.py", *options)
                reports.append(gilmon.load(folder / "trace.json").to_dict())
            before, after = (report["step_summary"]["mean_ms"] for report in reports)
            rows.append((before, reports[0]["estimates"]["step_without_top_holder_ms"], after))
        medians = (f"{statistics.median(column):.2f} ms" for column in zip(*rows, strict=True))
        yield f"`{example}.py`", *medians, spread([guess / after for _, guess, after in rows])
