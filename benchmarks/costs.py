"""The gain that the report promises against the real one, where a wait's length is not its cost."""

import statistics
from pathlib import Path

import gilmon
from benchmarks.harness import ROOT, Rows, python

_PROGRAM = ROOT / "tests" / "programs" / "costs.py"
_REPEATS = 3
# A smaller real gain is none, and an error cannot be given as a share of it.
_LEAST_GAIN = 0.1


def _measure(folder: Path, case: str) -> tuple[float, ...]:
    fixed = float(python(folder, _PROGRAM, case, "off").output)
    step = float(python(folder, _PROGRAM, case).output)
    # Step 0 is the program's set-up.
    report = gilmon.load(folder / "trace.json", steps=(1, None)).to_dict()
    least, most = (
        report["step_summary"]["mean_ms"] - report["estimates"][f"step_without_top_holder{end}_ms"]
        for end in ("", "_at_best")
    )
    return step, step - fixed, least, most, report["lost_percent"] - 100 * (1 - fixed / step)


def run(folder: Path) -> Rows:
    yield "Program", "Step", "Real gain", "Promised", "Error of `lost_percent`"
    gain_errors, point_errors = [], []
    for case in python(folder, _PROGRAM, "list").json:
        rows = [_measure(folder, case) for _ in range(_REPEATS)]
        step, real, least, most, points = map(statistics.median, zip(*rows, strict=True))
        point_errors.append(abs(points))
        if real >= _LEAST_GAIN * step:
            gain_errors.append(100 * abs(most / real - 1))
        promised = (
            f"{most:.1f} ms" if most - least < 0.05 * step else f"{least:.1f} to {most:.1f} ms"
        )
        yield f"`{case}`", f"{step:.1f} ms", f"{real:.1f} ms", promised, f"{points:+.1f} points"
    for name, pick in (("Median error", statistics.median), ("Worst error", max)):
        yield name, "", "", f"{pick(gain_errors):.1f}%", f"{pick(point_errors):.1f} points"
