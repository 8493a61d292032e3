"""Looking in on a running process: gilmon in both its ways, py-spy, and Python 3.15's sampler."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gilmon
from benchmarks import workloads
from benchmarks.harness import ENVIRONMENT, Rows, apart, median_within, ratios
from benchmarks.peers import PYTHON315, guilty_share
from gilmon.record import arming

_PAIRS = 101
_SAMPLER = [PYTHON315, "-m", "profiling.sampling", "attach", "--all-threads", "-o", "profile.txt"]
_SPY = [Path(sys.executable).with_name("py-spy"), "record", "-f", "raw", "-o", "profile.txt"]
_GILMON = [sys.executable, "-m", "gilmon", "attach", "-o", "profile.json"]
# The title, the name that `guilty_share` knows, and the command up to the pid.
_TOOLS: list[tuple[str, str, list[Any]]] = [
    ("`gilmon attach`, from outside", "gilmon", _GILMON),
    ("`gilmon attach`, armed", "gilmon", _GILMON),
    ("py-spy `--gil --nonblocking`", "py-spy", [*_SPY, "--gil", "--nonblocking", "--pid"]),
    ("`profiling.sampling --mode gil`", "sampling", [*_SAMPLER, "--mode", "gil", "--collapsed"]),
    ("`profiling.sampling --gecko`", "gecko", [*_SAMPLER, "--gecko"]),
]


class _Watched:
    def __init__(self, folder: Path, command: list[Any], *case: str) -> None:
        python = PYTHON315 if command[0] == PYTHON315 else sys.executable
        self.target = subprocess.Popen(
            [python, "-m", "benchmarks.attached_cases", *case],
            cwd=folder, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        self._hear()
        self.tool = subprocess.Popen(
            [*command, str(self.target.pid)],
            cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        )  # fmt: skip
        time.sleep(1.5)

    def _hear(self) -> str:
        assert self.target.stdout is not None
        return str(self.target.stdout.readline())

    def work(self) -> Any:
        print(file=self.target.stdin, flush=True)
        return json.loads(self._hear())

    def tools_seconds(self) -> float:
        """With those of gilmon's threads in an armed target."""
        threads = [*Path(f"/proc/{self.tool.pid}/task").iterdir()]
        for thread in Path(f"/proc/{self.target.pid}/task").iterdir():
            with contextlib.suppress(OSError):
                threads += [thread] * (thread / "comm").read_text().startswith("gilmon-")
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def close(self) -> None:
        """Each tool ends with its target."""
        self.target.communicate()
        self.tool.wait(120)


def _core_share(watched: _Watched) -> str:
    before, began = watched.tools_seconds(), time.perf_counter()
    for _ in range(4):
        watched.work()
    return f"{(watched.tools_seconds() - before) / (time.perf_counter() - began):.1%}"


def _slowdowns(watched: _Watched) -> Iterator[str]:
    """The tool is stopped for one half of each pair, so that the halves lie close together."""

    def work(is_watched: bool) -> Any:
        watched.tool.send_signal(signal.SIGCONT if is_watched else signal.SIGSTOP)
        time.sleep(0.03)
        return watched.work()

    pairs = [
        [work(False), work(True)] if i % 2 else [work(True), work(False)][::-1]
        for i in range(_PAIRS)
    ]
    work(True)
    for kind in range(len(pairs[0][0])):
        yield median_within(ratios([(off[kind], on[kind]) for off, on in pairs]), "x", 3)


def _main_threads_wait(folder: Path, tool: str, pid: int) -> float | None:
    if tool == "gilmon":
        threads = gilmon.load(folder / "profile.json").to_dict()["threads"]
        return float(next(thread["waited_ms"] for thread in threads if thread["tid"] == pid))
    if tool != "gecko":
        return None
    profile = json.loads((folder / "profile.txt").read_bytes())
    names = profile["shared"]["stringArray"]
    markers = next(t["markers"] for t in profile["threads"] if int(t["tid"]) == pid)
    rows = zip(markers["name"], markers["startTime"], markers["endTime"], strict=True)
    return float(sum(end - start for name, start, end in rows if names[name] == "Waiting for GIL"))


def _row(folder: Path, title: str, tool: str, command: list[Any]) -> Iterator[str]:
    options = ["armed"] * title.endswith("armed")

    def watching(*case: str) -> contextlib.closing[_Watched]:
        return contextlib.closing(_Watched(folder, command, *case, *options))

    yield title
    for case in ("decoy", "short_holds"):
        with watching(case) as watched:
            truth = watched.work()
        yield "names no holder" if tool == "gecko" else guilty_share(folder, tool)
        if case == "decoy":
            wait = _main_threads_wait(folder, tool, watched.target.pid)
            yield "none" if wait is None else f"{wait:.0f} of {truth:.0f} ms"
    for crowd in ([], ["crowded"]):
        with watching("short_holds", *crowd) as watched:
            yield _core_share(watched)
    if options:  # It goes on recording while its visitor is stopped.
        yield from ["as a trace"] * 3
        return
    with watching("calls") as watched:
        yield from _slowdowns(watched)


def armed_pairs(workload: str, count: int) -> list[list[float]]:
    @contextlib.contextmanager
    def armed() -> Iterator[None]:
        gilmon.arm()
        yield
        arming._disarm()

    return workloads.in_turns(getattr(workloads, workload), [armed], count)


def run(folder: Path) -> Rows:
    yield (
        "Tool", "Decoy", "Its wait", "Short holds", "Of a core", "With 200 idle threads",
        "Call loop", "The same, contended", "`os.write` loop",
    )  # fmt: skip
    for title, tool, command in _TOOLS:
        if command[0] != PYTHON315 or PYTHON315.exists():
            yield list(_row(folder, title, tool, command))
    yield "Armed, and not asked", "Against unarmed"
    for title, workload, count in (
        ("Python call loop", "call_loop", 101),
        ("Training step", "brief_training", 301),
        ("`os.write` to `/dev/null`", "writes", 61),
        ("Bare releases and acquires", "bare_release", 61),
        ("A fork, its exit and the wait for it", "forks", 101),
    ):
        yield title, median_within(ratios(apart(folder, armed_pairs, workload, count).json), "x", 3)
