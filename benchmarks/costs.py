"""The gain that the report promises against the real one, where a wait's length is not its cost."""

import statistics
from pathlib import Path

import gilmon
from benchmarks.harness import ROOT, Rows, median_within, python

_PROGRAMS = ROOT / "tests" / "programs"
_REPEATS = 3
# A smaller real gain is none, and an error cannot be given as a share of it.
_LEAST_GAIN = 0.1


def _measure(folder: Path, program: Path, case: str) -> tuple[float, ...]:
    fixed = float(python(folder, program, case, "off").output)
    step = float(python(folder, program, case).output)
    # Step 0 is the program's set-up.
    report = gilmon.load(folder / "trace.json", steps=(1, None)).to_dict()
    least, most = (
        report["step_summary"]["mean_ms"] - report["estimates"][f"step_without_top_holder{end}_ms"]
        for end in ("", "_at_best")
    )
    return step, step - fixed, least, most, report["lost_percent"] - 100 * (1 - fixed / step)


def run(folder: Path, program: Path = _PROGRAMS / "costs.py") -> Rows:
    yield "Program", "Step", "Real gain", "Promised", "Error of `lost_percent`"
    gain_errors, point_errors = [], []
    for case in python(folder, program, "list").json:
        rows = [_measure(folder, program, case) for _ in range(_REPEATS)]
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


def run_on_a_device(folder: Path) -> Rows:
    yield from run(folder, _PROGRAMS / "device_costs.py")
    added, plain = python(folder, _PROGRAMS / "device_hooks.py", "launch_cost").json
    cost = f"+{median_within(added, ' ns', 1)} on {statistics.median(plain):.1f} ns"
    yield "A launch that does nothing", "", "", "", cost
