"""Other profilers on the same work: their cost, and how much of their ranking the culprit gets.

Python 3.15's sampler is taken from GILMON_BENCH_PYTHON315, or from `make interpreters`.
"""

import json
import os
import re
import sys
from pathlib import Path

import gilmon
from benchmarks.harness import ROOT, Outcome, Rows, apart, execute, median_within, ratios
from benchmarks.peer_cases import cost_pairs

_TOOLS = {
    "gilmon": "gilmon",
    "py-spy": "py-spy `--gil`",
    "sampling": "`profiling.sampling --mode gil`",
    "viztracer": "viztracer",
    "gilknocker": "gilknocker",
    "with_stack": "torch.profiler `with_stack=True`",
}
PYTHON315 = Path(os.environ.get("GILMON_BENCH_PYTHON315", ROOT / ".envs/3.15/bin/python"))
# Tracers are too slow for more, and far too slow to be mistaken for noise. The suite "attaching"
# has the cost of the tools that work from outside.
_PAIRS = {"gilmon": 101, "gilknocker": 101, "viztracer": 11, "with_stack": 11}


def _profile(folder: Path, case: str, tool: str) -> Outcome:
    python = PYTHON315 if tool == "sampling" else sys.executable
    program = ["-m", "benchmarks.peer_cases", case, tool]
    if tool == "py-spy":
        spy = [
            Path(sys.executable).with_name("py-spy"),
            "record",
            "--gil",
            "-f",
            "raw",
            "-o",
            "profile.txt",
        ]
        # It sometimes exits with an error after a good recording, having lost its child.
        return execute(
            folder, "sh", "-c", '"$@" || test -s profile.txt', "-", *spy, "--", python, *program
        )
    if tool == "sampling":
        options = ["--mode", "gil", "--all-threads", "--collapsed", "-o", "profile.txt"]
        return execute(folder, python, "-m", "profiling.sampling", "run", *options, *program)
    return execute(folder, python, *program)


def guilty_share(folder: Path, tool: str) -> str:
    """Of the tool's own measure: wait caused, samples with the GIL, or time in calls."""
    if tool == "gilknocker":
        return "names no code"
    if tool == "gilmon":
        holders = gilmon.load(folder / "profile.json", victim="MainThread").to_dict()["holders"]
        weights = [(str(holder["stack"]), holder["caused_wait_ms"]) for holder in holders]
    elif tool in ("py-spy", "sampling"):
        lines = (line.rpartition(" ") for line in (folder / "profile.txt").read_text().splitlines())
        weights = [
            (stack, int(count))
            for stack, _, count in lines
            if re.search("decoy|_with_victim|work", stack)
        ]
    else:
        events = json.loads((folder / "profile.json").read_bytes())["traceEvents"]
        weights = [
            (e["name"], e["dur"]) for e in events if re.search("guilty|harmless|sleep", e["name"])
        ]
    guilty = sum(weight for name, weight in weights if "guilty" in name)
    return f"{guilty / max(sum(weight for _, weight in weights), 1e-9):.0%}"


def run(folder: Path) -> Rows:
    yield "Tool", "Call loop", "`os.write` loop", "Decoy", "Short holds"
    for tool, title in _TOOLS.items():
        if tool == "sampling" and not PYTHON315.exists():
            yield title, "no Python 3.15 found", "", "", ""
            continue
        costs = [
            median_within(ratios(apart(folder, cost_pairs, tool, work, _PAIRS[tool]).json), "x", 2)
            if tool in _PAIRS
            else ""
            for work in ("call_loop", "writes")
        ]
        shares = []
        for case in ("decoy", "short_holds"):
            _profile(folder, case, tool)
            shares.append(guilty_share(folder, tool))
        yield title, *costs, *shares
