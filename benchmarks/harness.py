"""Runs things apart and sums up repeated measurements."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
Rows = Iterator[Sequence[str]]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def spread(values: Sequence[float], unit: str = "x", digits: int = 2) -> str:
    """The median, and the quartiles in brackets."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:,.{digits}f}{unit} ({low:,.{digits}f} to {high:,.{digits}f})"


def median_within(values: Sequence[float], unit: str, digits: int) -> str:
    """The median, and in brackets the range that holds the true one with 95% confidence."""
    ordered, margin = sorted(values), 0.98 * len(values) ** 0.5
    rank = max(int(len(values) / 2 - margin), 0)
    low, middle, high = ordered[rank], statistics.median(values), ordered[-rank - 1]
    return f"{middle:,.{digits}f}{unit} ({low:,.{digits}f} to {high:,.{digits}f})"


def ratios(pairs: Sequence[Sequence[float]]) -> list[float]:
    return [second / first for first, second in pairs]


@dataclass
class Outcome:
    seconds: float
    peak_mib: float
    output: str

    @property
    def json(self) -> Any:
        """The last line that is JSON; some peers print after the program has."""
        return json.loads([line for line in self.output.splitlines() if line[:1] in ("[", "{")][-1])


def execute(folder: Path, *command: object) -> Outcome:
    with (folder / "stdout").open("w+") as output, (folder / "stderr").open("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=ENVIRONMENT, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = status
        output.seek(0)
        errors.seek(0)
        if status != 0:
            raise RuntimeError(f"{command} failed:\n{errors.read()}")
        return Outcome(seconds, usage.ru_maxrss / 1024, output.read(1 << 20))


def python(folder: Path, *arguments: object) -> Outcome:
    return execute(folder, sys.executable, *arguments)


def apart(folder: Path, function: Any, *arguments: object) -> Outcome:
    """Calls one of this package's functions in a fresh process, which prints what it returns."""
    call = f"{function.__name__}(*{arguments!r})"
    program = f"import json; from {function.__module__} import *; print(json.dumps({call}))"
    return python(folder, "-c", program)
