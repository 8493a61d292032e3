"""Stages two stalls with a known answer, and sees how much of it a real recording gets."""

import ctypes
import importlib.metadata
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gilmon.errors import GilmonError
from gilmon.record.extension import native
from gilmon.record.spooling import limitations
from gilmon.record.tracing import trace

_CAPTURE = "GIL capture"
# This is compiled under a file name of its own, because stacks leave out gilmon's frames.
_STALLS = """
def blocked():
    libc.usleep(30_000)
def running():
    sorted(numbers)
"""


@dataclass
class Check:
    subject: str
    passed: bool
    detail: str


def check_everything() -> list[Check]:
    """Runs the checks of recording. The first result says whether it works at all."""
    try:
        capabilities = native.capabilities()
        holders = _stage_stalls(capabilities["gil_disabled"])
    except GilmonError as error:
        return [Check(_CAPTURE, False, str(error))]
    caused = sum(holder["caused_wait_ms"] for holder in holders)
    seen = {h["stack"][0]["function"]: h for h in reversed(holders) if h["stack"]}
    blocked = seen.get("blocked", {})
    running = seen.get("running", {})

    def native_check(subject: str, holder: dict[str, Any]) -> Check:
        functions = [frame["function"] for frame in holder.get("native", [])][::-1]
        return Check(subject, bool(functions), " > ".join(functions[:3]) or "none was seen")

    saw = "the GIL is disabled; in pauses, saw" if capabilities["gil_disabled"] else "saw"
    clock = (
        "the CPU's cycle counter"
        if capabilities["cycle_counter"]
        else "clock_gettime, which costs more"
    )
    return [
        Check(_CAPTURE, caused > 30, f"{saw} {caused:.0f} ms of staged waiting, timed by {clock}"),
        Check(
            "Python stacks",
            bool(blocked and running),
            f"found {bool(blocked) + bool(running)} of 2 staged lines",
        ),
        native_check("native stack, blocked", blocked),
        native_check("native stack, on the CPU", running),
        *(Check("this machine", False, sentence) for sentence in limitations()),
        _torch(),
    ]


def _stage_stalls(has_no_gil: bool) -> list[dict[str, Any]]:
    numbers = [(index * 7919 % 100_003) / 7 for index in range(150_000)]
    stalls: dict[str, Any] = {"libc": ctypes.PyDLL(None), "numbers": numbers}
    exec(compile(_STALLS, "<doctor>", "exec"), stalls)

    def stall(functions: list[Callable[[], None]]) -> None:
        for function in functions:
            time.sleep(0.003)
            function()

    holder = threading.Thread(target=stall, args=([stalls["blocked"], stalls["running"]] * 5,))
    with tempfile.TemporaryDirectory(prefix="gilmon-") as folder:
        with trace(os.path.join(folder, "trace.json"), profiler=None) as tracing:
            holder.start()
            while holder.is_alive():
                time.sleep(0.001)
                if has_no_gil:
                    sys._current_frames()  # It stops the world, and so waits for the staged call.
        report = tracing.report(victim=threading.current_thread().name).to_dict()
    for finding in report["findings"]:
        if has_no_gil and "pauses" in finding["message"] and finding["kind"] == "degraded":
            raise GilmonError(finding["message"])
    return [*report["holders"], *report["pauses"]]


def _torch() -> Check:
    try:
        return Check("torch", True, f"version {importlib.metadata.version('torch')}")
    except importlib.metadata.PackageNotFoundError:
        return Check("torch", False, "not installed, so traces have the GIL alone")
