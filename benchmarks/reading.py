"""How fast reports are, against merely loading the file."""

from pathlib import Path

import gilmon
from benchmarks import workloads
from benchmarks.harness import Outcome, Rows, apart, python, spread

_REPEATS = 7


def record(name: str, steps: int) -> list[float]:
    """Small transformer steps with torch's events throughout, beside a holder."""
    import torch

    model = torch.nn.TransformerEncoderLayer(32, 2, 64)
    with gilmon.trace(name, profiler=torch.profiler.profile()) as t, workloads.holder(1000, 0.01):
        for _ in range(steps):
            model(torch.ones(8, 2, 32)).sum().backward()
            t.step()
    return [t.path.stat().st_size / 1e6]


def run(folder: Path) -> Rows:
    def report(*arguments: str) -> Outcome:
        return python(folder, "-m", "gilmon", "report", *arguments)

    (tiny_mb,) = apart(folder, record, "small.json", 5).json
    small = [report("small.json").seconds for _ in range(9)]
    yield f"{tiny_mb:.1f} MB", "`gilmon report`", spread(small, " s"), "", ""
    for megabytes in (30, 300):
        (size,) = apart(folder, record, "large.json", round(5 * megabytes / tiny_mb)).json
        runs = [
            (
                python(folder, "-c", "import json; json.load(open('large.json'))"),
                report("large.json"),
                report("large.json", "--victim", "MainThread"),
                report("large.json", "--steps", "100:120"),
            )
            for _ in range(_REPEATS)
        ]
        for index, title in enumerate(
            ("`json.load`", "`gilmon report`", "the same from the events", "`--steps 100:120`")
        ):
            yield (
                f"{size:.0f} MB",
                title,
                spread([run[index].seconds for run in runs], " s"),
                spread([run[0].seconds / run[index].seconds for run in runs], "x as fast", 1),
                f"{runs[0][index].peak_mib:,.0f} MiB",
            )
