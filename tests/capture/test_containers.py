"""Sandboxes with clocks of their own, and CPU quotas."""

import os
import shutil
from pathlib import Path

import pytest
from support import reports
from support.sandbox import PROGRAMS, PYTHON

FAULTS = PROGRAMS / "faults.py"


def test_a_monotonic_clock_that_has_only_just_started(box, shifted_clocks):
    box.env |= {"LD_PRELOAD": str(shifted_clocks), "NO_CYCLE_COUNTER": "1"}
    box.python(FAULTS, "on_a_new_clock", shifted_clocks)
    report = box.report()
    assert reports.thread(report, "MainThread")["max_wait_ms"] > 100
    assert report["processes"][0]["unrecorded_ms"] == 0


@pytest.mark.skipif(not shutil.which("runsc") or os.geteuid(), reason="needs gVisor and root")
def test_under_gvisor(box):
    script = f"cd {box.folder} && {PYTHON} {FAULTS} attempt return && {PYTHON} -m gilmon report ."
    gvisor = ("runsc", f"--root={box.folder}/state", "--network=none", "--ignore-cgroups", "do")
    result = box.finish(box.start("sh", "-c", script, command=gvisor))
    assert "% of that was worker blocked (faults.py" in " ".join(result.out.split())


@pytest.fixture
def quarter_of_a_core():
    """A cgroup with no limit of its own, inside one that has. So it is for a pod's container."""
    is_version_1 = Path("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists()
    pod = Path("/sys/fs/cgroup", "cpu" * is_version_1, f"gilmon-test-{os.getpid()}")
    try:
        (pod / "container").mkdir(parents=True)
        (pod / ("cpu.cfs_quota_us" if is_version_1 else "cpu.max")).write_text("25000")
    except OSError as error:
        reason = f"cannot make a cgroup: {error}"
    else:
        reason = yield pod / "container"
    for group in filter(Path.exists, (pod / "container", pod)):
        group.rmdir()
    if reason:
        pytest.skip(reason)


def test_a_throttled_process_is_told_so(box, quarter_of_a_core):
    box.python(FAULTS, "throttled", quarter_of_a_core)
    report = box.report()
    (process,) = report["processes"]
    assert process["cpu_quota"] == 0.25
    assert process["throttled_percent"] > 30
    assert "throttled: its container may use 0.25 CPUs" in reports.message(report, "cpu_starved")
