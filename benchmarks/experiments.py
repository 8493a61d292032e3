"""The gain that an experiment measures, against that of the real fix in a run of its own."""

import statistics
from pathlib import Path

import gilmon
from benchmarks.harness import ROOT, Rows, python

_PROGRAM = ROOT / "tests" / "programs" / "experiments.py"
_EXAMPLE_STEPS = {"train": 6000, "prefetch": 250, "checkpoint": 4500}
_IDLE_RUNS = 20


def _tried(folder: Path) -> dict[str, dict[str, float]]:
    return {row["kind"]: row for row in gilmon.load(folder / "trace.json").to_dict()["experiments"]}


def _row(name: str, kind: str, row: dict[str, float], real_ms: float) -> tuple[str, ...]:
    if row["skipped"]:
        return f"`{name}`", f"`{kind}`", str(row["skipped"]), f"{real_ms:.1f} ms"
    interval = f"{row['gain_low_ms']:.1f} to {row['gain_high_ms']:.1f}"
    gain = row["before_ms"] - row["after_ms"]
    return f"`{name}`", f"`{kind}`", f"{gain:.1f} ms ({interval})", f"{real_ms:.1f} ms"


def _example_step(folder: Path, name: str, *options: object) -> float:
    python(folder, ROOT / "examples" / f"{name}.py", *options)
    steps = gilmon.load(folder / "trace.json").to_dict()["steps"]
    # The default profiler slows the first steps.
    return statistics.fmean(step["duration_ms"] for step in steps[len(steps) // 4 :])


def run(folder: Path) -> Rows:
    yield "Program", "Trial", "Measured gain", "Real gain"
    for name in ("logger", "convoy", "garbage"):
        plain = python(folder, _PROGRAM, name).json["mean"]
        python(folder, _PROGRAM, name, "try")
        for kind, row in _tried(folder).items():
            if fix := row["apply"] or (name == "logger" and kind == "hold_back" and "off"):
                yield _row(
                    name, kind, row, plain - python(folder, _PROGRAM, name, fix).json["mean"]
                )
    for name, steps in _EXAMPLE_STEPS.items():
        plain, fixed = (
            _example_step(folder, name, "--steps", steps // 3, *fix) for fix in ([], ["--fixed"])
        )
        python(folder, ROOT / "examples" / f"{name}.py", "--steps", steps, "--experiments")
        yield _row(f"{name}.py", "hold_back", _tried(folder)["hold_back"], plain - fixed)
    claims = 0
    for _ in range(_IDLE_RUNS):
        python(folder, _PROGRAM, "nothing_to_gain", "try")
        claims += any((row["gain_low_ms"] or 0) > 0 for row in _tried(folder).values())
    yield "`nothing_to_gain`", "All", f"A gain in {claims} of {_IDLE_RUNS} runs", "None"
