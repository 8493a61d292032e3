"""A recording outlasts what happens to its folder and its disk."""

import pytest
from support import reports
from support.sandbox import PROGRAMS

FAULTS = PROGRAMS / "faults.py"


@pytest.fixture
def temporary(box):
    (box / "tmp").mkdir()
    box.env["TMPDIR"] = str(box / "tmp")
    return box / "tmp"


def stalls_by_process(box, path):
    holders = box.report(path, "--workers", "--victim", "victim")["holders"]
    culprits = [holder for holder in holders if reports.is_culprit(holder)]
    pids = {holder["pid"] for holder in culprits}
    return [round(sum(h["caused_wait_ms"] for h in culprits if h["pid"] == p) / 200) for p in pids]


@pytest.mark.parametrize(
    ("how", "folder"),
    [
        ("renamed", "final"),
        ("archived", "out"),
        ("remade", "out"),
        ("emptied", "out"),
        ("deleted", "out"),
    ],
)
def test_the_trace_has_all_from_before_and_after(box, temporary, how, folder):
    assert box.python(FAULTS, "changes_its_folder", how, "return").json == f"{folder}/trace.json"
    assert stalls_by_process(box, folder) == [2, 2, 2]
    assert "unrecorded_workers" not in reports.kinds(box.report(folder))
    assert (list(box.folder.rglob("*.spool-*")), list(temporary.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("how", "folder"), [("renamed", "final"), ("remade", "out"), ("deleted", "tmp")]
)
@pytest.mark.sanitized
def test_and_so_has_a_killed_runs_recording(box, temporary, how, folder):
    result = box.python(FAULTS, "changes_its_folder", how, "kill", status=-9)
    assert stalls_by_process(box, f"{folder}/trace.json") == [2, 2, 2]
    assert (str(temporary) in result.err) == (folder == "tmp")


def test_what_was_deleted_for_good_is_mentioned(box):
    assert "1 of its child" in box.python(FAULTS, "loses_a_finished_worker").notices[0]
    report = box.report("out")
    assert "1 of its child" in reports.message(report, "unrecorded_workers")
    assert report["verdict"] == "unknown"


@pytest.mark.parametrize(("how", "folder"), [("remade", "out"), ("renamed", "final")])
def test_a_daemon_that_changes_its_folder(box, temporary, how, folder):
    box.gilmon("run", "-o", "out/trace.json", FAULTS, "daemon_changes_its_folder", how)
    assert [path.name for path in (box / folder).iterdir()] == ["trace.json"]
    assert stalls_by_process(box, folder) == [1]


def test_a_kill_just_after_a_deletion(box, temporary):
    box.python(FAULTS, "killed_just_after_a_deletion", status=-9)
    assert stalls_by_process(box, temporary) == [1]


def test_a_child_that_is_still_starting_finds_the_renamed_folder(box):
    box.python(FAULTS, "renames_its_folder_under_a_new_child")
    assert stalls_by_process(box, "final") == [1]


def test_a_child_whose_disk_is_full_acquits_nobody(box):
    box.python(FAULTS, "child_meets_a_full_disk")
    assert box.report("trace.json", "--workers")["verdict"] == "unknown"


@pytest.mark.parametrize("ending", ["stop", "go on"])
def test_a_stall_that_could_not_be_dumped_at_once_is_not_lost(box, ending):
    box.python(FAULTS, "monitor_owes_a_dump", ending, timeout=60)
    assert stalls_by_process(box, "gilmon-dumps") == [2]


def test_a_recording_that_lost_its_beginning_does_not_acquit(box, temporary):
    box.python(FAULTS, "loses_its_descriptors_and_its_folder")
    report = box.report("out")
    assert report["verdict"] == ("contended" if report["holders"][1:] else "unknown")


def test_without_a_working_folder(box):
    result = box.python(FAULTS, "loses_its_working_folder", box.folder)
    assert result.json == ["contended", "cannot write trace.json: No such file or directory."]


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize("fault", ["full disk", "no descriptors", "deleted folder"])
def test_a_monitor_outlasts_a_fault_and_dumps_the_stall(box, temporary, fault, when):
    box.python(FAULTS, "monitor_meets", fault, when, timeout=60)
    (dump,) = (box / "gilmon-dumps").iterdir()
    assert stalls_by_process(box, dump) == [2]
    assert list(temporary.iterdir()) == []


@pytest.mark.sanitized
def test_a_disk_that_is_full_for_a_moment_costs_nothing(box):
    assert len(box.python(FAULTS, "trace_meets_a_full_disk", 0).notices) == 1
    assert stalls_by_process(box, "trace.json") == [1]
    assert "incomplete" not in reports.kinds(box.report())


def test_one_that_stays_full_leaves_a_gap_that_acquits_nobody(box):
    box.python(FAULTS, "trace_meets_a_full_disk", 1_500_000)
    report = box.report()
    assert report["verdict"] == "unknown"
    assert report["processes"][0]["unrecorded_ms"] > 200
    assert "cannot tell" in report["headline"]
    assert len(report["steps"]) == 5  # Of the seven, one lost its mark, and one has the gap.
    assert "not recorded" in {event["name"] for event in box.events()}
    assert "missing" in box.gilmon("report", "trace.json", "--fail-over", 5, status=1).err


def test_a_dump_that_cannot_be_written_leaves_its_recording(box):
    said = box.python(FAULTS, "dump_without_a_writer").json
    (folder,) = box.folder.glob("last.json.spool-*")
    assert str(folder) in said
    assert stalls_by_process(box, "last.json") == [1]
