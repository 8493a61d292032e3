"""Child processes appear in their parent's trace."""

import pytest
from support import reports
from support.sandbox import PROGRAMS


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("ending", ["return", "_exit", "terminate", "outlive"])
def test_however_it_starts_and_ends(box, method, ending):
    box.python(PROGRAMS / "children/start_and_end.py", method, ending)
    report = box.report("trace.json", "--workers", "--victim", "victim")
    assert [process["name"] for process in report["processes"]] == ["start_and_end.py", "kid"]
    assert report["holders"][0]["pid"] == report["processes"][1]["pid"]
    assert report["holders"][0]["holds"] == 3
    assert reports.share(report) >= 0.9
    assert "incomplete" not in reports.kinds(report)
    assert set(box.files()) <= {"trace.json", "stalled"}


@pytest.mark.per_version
def test_their_waits_count_only_when_asked_for(box):
    box.python(PROGRAMS / "children/one_child.py")
    assert len(box.report()["processes"]) == 3
    assert box.report()["verdict"] == "not_contended"
    assert box.report("trace.json", "--workers")["verdict"] == "contended"


def test_children_can_be_left_out_and_subprocesses_always_are(box):
    box.python(PROGRAMS / "children/left_out.py")
    assert len(box.report("without.json")["processes"]) == 1
    assert len(box.report("subprocess.json")["processes"]) == 1


def test_children_from_before_the_trace_are_mentioned(box):
    box.python(PROGRAMS / "children/from_before_the_trace.py")
    assert "1 child process" in reports.message(box.report(), "unrecorded_workers")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.per_version
def test_a_child_that_traces_takes_over_and_overwrites_nothing(box, method):
    result = box.python(PROGRAMS / "children/own_trace.py", method)
    assert len(box.report()["processes"]) == 1
    assert box.report(f"trace.pid{result.json}.json")["verdict"] == "contended"


def test_a_child_has_no_threads_of_ours_until_all_fork_handlers_have_run(box):
    """memray's handler is what frees the lock that its malloc takes on any other thread."""
    result = box.python(PROGRAMS / "children/fork_handlers.py")
    assert result.out.split() == ["1"] * 3
    assert len(box.report()["processes"]) == 4


@pytest.mark.per_version
def test_forking_under_contention(box):
    box.python(PROGRAMS / "children/forking_under_contention.py")
    assert len(box.report()["processes"]) == 31
