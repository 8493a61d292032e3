"""The program sees none of our processes, locks or signals."""

import pytest
from support import reports
from support.sandbox import PROGRAMS

FAULTS = PROGRAMS / "faults.py"


def test_a_job_that_locks_its_own_folder_gets_its_trace(box):
    box.python(FAULTS, "locks_its_folder", timeout=30)
    assert box.files() == ["trace.json"]


@pytest.mark.per_version
@pytest.mark.sanitized
def test_a_supervisor_meets_none_of_our_processes(box):
    assert box.python(FAULTS, "supervises").json == [[], []]
    assert reports.is_culprit(box.report("gilmon-dumps")["holders"][0])
    assert reports.is_culprit(box.report()["holders"][0])


@pytest.mark.parametrize("how", ["position", "keyword"])
@pytest.mark.per_version
@pytest.mark.sanitized
def test_no_thread_runs_after_os_exit_and_the_child_is_recorded_to_its_end(box, how):
    assert box.python(FAULTS, "exits_at_once", how).json == [3] * 8
    report = box.report()
    assert len(report["processes"]) == 9
    assert all(process["duration_ms"] >= 5 for process in report["processes"])


def test_a_thread_that_waits_for_any_signal_gets_none_and_is_sampled_all_the_same(box):
    assert box.python(FAULTS, "waits_for_signals").json == []
    holders = box.report("trace.json", "--victim", "worker")["holders"]
    blocking = next(h for h in holders if "600_000" in reports.source(h["stack"][0]))
    assert blocking["native"]


def test_libc_still_gets_its_own_signal(box):
    assert box.python(FAULTS, "changes_its_user", timeout=30).json == "done"


@pytest.mark.parametrize(("what", "started"), [("monitor", 1), ("listener", 4)])
@pytest.mark.per_version
@pytest.mark.sanitized
def test_threads_that_start_together(box, what, started):
    result = box.python(FAULTS, "starts_together", what, timeout=30)
    assert (result.json, result.err, box.files()) == (started, "", [])


@pytest.mark.per_version
def test_an_interrupted_stop_leaves_nothing_behind(box):
    result = box.python(FAULTS, "interrupted_throughout_a_stop", timeout=60)
    assert (result.json, result.err) == ([True, []], "")


@pytest.mark.per_version
@pytest.mark.sanitized
def test_a_timeout_for_a_thread_that_forks_arrives_in_that_thread(box):
    result = box.python("-W", "ignore", FAULTS, "timed_out_in_a_fork")
    assert (result.json, result.err) == (["_add_warning_filter", "_before", "_in_parent"], "")


def test_a_listeners_child_blocks_the_signals_that_any_other_would(box):
    from_listener, from_main = box.python(FAULTS, "listener_starts_a_process").json
    assert from_listener == from_main
