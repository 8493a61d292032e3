"""The data outlives kills, hangs and full disks, and so does the program."""

import signal
import stat
import time

import pytest
from support import reports
from support.sandbox import PROGRAMS

STALLED = PROGRAMS / "survival/stalled_then_ended.py"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("SIGKILL", -signal.SIGKILL),
        ("SIGTERM", -signal.SIGTERM),
        ("crash", -signal.SIGSEGV),
        ("_exit", 7),
    ],
)
def test_a_killed_run_is_reported_and_merged(box, ending, status):
    box.python(STALLED, ending, status=status)
    report = box.report("trace.json", "--victim", "victim")
    assert report["holders"][0]["holds"] == 3
    assert reports.share(report) >= 0.9
    assert "incomplete" in reports.kinds(report)
    box.gilmon("merge", "trace.json", "-o", "saved.json")
    assert box.report("saved.json", "--victim", "victim") == report


def test_the_spool_is_private(box):
    box.python(STALLED, "_exit", status=7)
    (folder,) = box.folder.glob("trace.json.spool-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((folder / "main.gil").stat().st_mode) == 0o600


@pytest.mark.emulated
def test_a_hold_that_never_ended_is_there_up_to_the_kill(box):
    program = PROGRAMS / "survival/endless_hold.py"
    process = box.start(program)
    box.wait_for("holding")
    time.sleep(1)
    process.kill()
    process.wait()
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert report["holders"][0]["max_hold_ms"] >= 750


def test_an_earlier_trace_is_replaced_only_by_a_complete_one(box):
    box.run("import gilmon; gilmon.trace().start().stop()")
    earlier = (box / "trace.json").read_bytes()
    box.python(STALLED, "_exit", status=7)
    assert (box / "trace.json").read_bytes() == earlier
    report = box.report()
    assert report["verdict"] == "contended"
    assert "newer than trace.json" in reports.message(report, "incomplete")
    box.run("import gilmon; gilmon.trace().start().stop()")
    assert box.report()["verdict"] == "not_contended"
    assert box.report("trace.earlier1.json")["verdict"] == "contended"


def test_a_full_disk_stops_the_recording_and_not_the_program(box):
    box.run("import gilmon; gilmon.trace().start().stop()")
    earlier = (box / "trace.json").read_bytes()
    result = box.python(PROGRAMS / "survival/full_disk.py")
    assert result.json == "trained"
    assert len(result.err.splitlines()) == 1
    assert "the program goes on" in result.err
    assert (box / "trace.json").read_bytes() == earlier
    assert "incomplete" in reports.kinds(box.report())


def test_a_failed_merge_keeps_the_recording(box):
    result = box.python(PROGRAMS / "survival/failed_merge.py")
    (folder,) = box.folder.glob("trace.json.spool-*")
    assert str(folder) in result.err
    assert box.report(folder)["verdict"] == "contended"


@pytest.mark.per_version
@pytest.mark.sanitized
def test_a_hold_that_hangs_is_diagnosed_once_without_the_gil(box):
    result = box.python(PROGRAMS / "survival/hanging_hold.py")
    assert len(result.notices) == 1
    for text in (result.err, reports.message(box.report(), "hang")):
        opening, holder = text.split("\n  ", 1)
        assert "worker" in opening.partition("holds the GIL")[0]
        assert "victim" in opening.partition("Waiting for it")[2]
        assert (
            holder.index("nanosleep")
            < holder.index("stuck_here")
            < holder.index("waits for the GIL")
        )


def test_a_spinning_holder_is_diagnosed_with_its_native_stack(box, misbehaving):
    result = box.python(PROGRAMS / "survival/spinning_holder.py", misbehaving)
    assert "engine::crunch" in result.err


def test_a_hang_that_is_not_the_gil_says_where_each_thread_stands(box):
    result = box.python(PROGRAMS / "survival/hang_elsewhere.py")
    assert len(result.notices) == 1
    assert "Nobody is waiting for the GIL" in result.err
    assert "deadlocked" in result.err.partition("loader")[2]
    assert "hang_elsewhere.py:16" in result.err
