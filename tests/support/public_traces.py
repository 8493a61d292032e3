"""Real torch.profiler traces of 2021 to 2026. They are others' work, and not in this repository."""

import os
from pathlib import Path

import pytest

from support import made_up
from support.sandbox import ROOT

FOLDER = Path(os.environ.get("GILMON_PUBLIC_TRACES", ROOT.parent / "shared" / "traces"))
ALL = sorted(FOLDER.glob("*.json.gz"))
needed = pytest.mark.skipif(not ALL, reason="no public traces: set GILMON_PUBLIC_TRACES")
each = pytest.mark.parametrize("public_trace", ALL or [None], ids=lambda path: path and path.name)


def nanoseconds(trace, event):
    return trace.get("baseTimeNanoseconds", 0) + round(event["ts"]) * 1000


def profiler_steps(trace):
    on_cpu = (e for e in trace["traceEvents"] if e.get("cat") != "gpu_user_annotation")
    return sorted(
        (e for e in on_cpu if e.get("name", "").startswith("ProfilerStep#")), key=lambda e: e["ts"]
    )


def recording_for(trace, stalls=((1, 26),), tid=None):
    """As if a logger had stalled a thread at these milliseconds after the first step began."""
    steps = profiler_steps(trace)
    duration = (steps[-1]["ts"] + steps[-1]["dur"] - steps[0]["ts"]) / 1000 + 1
    threads = {"trainer": int(tid or steps[0]["tid"]), "logger": 4_000_001}
    holds = [("logger", *stall, made_up.site(7)) for stall in stalls]
    holds += [("trainer", end, end + 0.002, None) for _, end in stalls]
    waits = [("trainer", *stall) for stall in stalls]
    start = nanoseconds(trace, steps[0])
    return made_up.process(threads, duration, holds, waits, start=start, pid=steps[0]["pid"])
