"""Who is blamed for a pause. The truth is the victim's own clock."""

import os
import re

import pytest
from support import reports
from support.free_threading import FOLDER, MARKS, caused_ms

pytestmark = MARKS


def run(box, case):
    said = box.python(FOLDER / "pausing.py", case).json
    assert said["gil"] is False
    return said["late_ms"]


@pytest.mark.parametrize(
    ("case", "role", "cause", "native"),
    [
        ("collections", "requester", "gc", ""),
        ("long_call_and_collection", "laggard", "blocked", "usleep"),
        ("dumps_and_frames", "laggard", "native", "encoder"),
        ("shared_list", "owner", "native", "sort"),
        ("with_lock", "owner", "blocked", "sleep"),
        ("acquired_lock", "owner", "blocked", "sleep"),
        ("logging_lock", "owner", "blocked", "sleep"),
        ("owner_is_stopped", "laggard", "blocked", "usleep"),
    ],
)
def test_the_victims_lateness_is_explained(box, case, role, cause, native):
    late_ms = run(box, case)
    report = box.report("trace.json", "--victim", "victim")
    top = report["pauses"][0]
    assert (report["verdict"], report["holders"]) == ("gil_disabled", [])
    assert (top["thread"], top["role"], top["cause"]) == ("worker", role, cause)
    assert any(f"# CULPRIT {case}" in reports.source(frame) for frame in top["stack"])
    assert native in reports.native_names(top)
    assert (
        caused_ms(report, lambda p: (p["thread"], p["role"]) == ("worker", role)) >= 0.85 * late_ms
    )
    assert caused_ms(report, lambda p: p["thread"] == "bystander") < 0.1 * late_ms
    assert report["lost_percent"] > 40
    assert "The GIL is disabled, but victim lost" in report["headline"]
    assert "pause" in reports.kinds(report)


def test_on_one_core_the_wait_is_spinning_and_the_owner_is_still_found(box):
    cpu = min(os.sched_getaffinity(0))
    box.shell(f"taskset -c {cpu} ${{GILMON_TEST_PYTHON:-python}} {FOLDER}/pausing.py shared_list")
    report = box.report("trace.json", "--victim", "victim")
    site = report["wait_sites"][0]
    assert site["spinning_ms"] > 0.1 * site["waited_ms"]
    assert "shared.append" in reports.source(site["stack"][0])
    assert caused_ms(report, lambda p: p["thread"] == "worker") > 0.85 * site["waited_ms"]
    assert caused_ms(report, lambda p: p["thread"] == "bystander") < 0.01 * site["waited_ms"]


def test_the_finding_on_a_laggard_names_who_asked_for_the_stop(box):
    run(box, "long_call_and_collection")
    message = reports.message(box.report("trace.json", "--victim", "victim"), "pause")
    assert "worker keeps the world from stopping" in message
    assert "a garbage collection by collector" in message


def test_the_advice_on_collections_helps(box):
    box.python(FOLDER / "garbage.py")
    before = box.report()
    (line,) = re.findall("`(.*?)`", reports.message(before, "pause"))
    box.python(FOLDER / "garbage.py", line)
    costs = [caused_ms(report, lambda p: p["cause"] == "gc") for report in (before, box.report())]
    assert costs[1] < costs[0] / 2


def test_a_long_call_that_no_stop_waits_for_gets_no_blame(box):
    run(box, "long_call")
    report = box.report("trace.json", "--victim", "victim")
    assert not any("usleep" in reports.native_names(pause) for pause in report["pauses"])
    assert "pauses are not the problem" in report["headline"]


def test_a_folder_named_after_a_python_is_no_library(box):
    late_ms = run(box, "in_a_folder_named_for_python")
    report = box.report("trace.json", "--victim", "victim")
    assert reports.thread(report, "victim")["waited_ms"] > late_ms / 2


def test_the_programs_own_yields_are_no_spinning(box):
    run(box, "yielding")
    assert reports.thread(box.report(), "victim")["waits"] < 10


def test_owners_that_end_while_others_still_wait(box):
    box.python(FOLDER / "brief_owners.py")
    assert box.report()["pauses"][0]["role"] == "owner"


def test_idle_threads_are_not_paused(box):
    run(box, "idle")
    idlers = [thread for thread in box.report()["threads"] if thread["name"] == "idler"]
    assert len(idlers) == 4
    # Each was idle for over a second, and may have met another at a lock as it started or ended.
    assert max(thread["waited_ms"] for thread in idlers) < 100


def test_a_pause_of_the_producer_reaches_the_trainer(box):
    waited_ms = box.python(FOLDER / "chain.py").json
    report = box.report()
    top = report["pauses"][0]
    assert (top["thread"], top["role"], top["via"]) == ("score", "owner", ["produce"])
    assert reports.is_culprit(top)
    assert 0.5 * waited_ms < top["indirect_wait_ms"] < waited_ms
    assert [step["step"] for step in report["steps"]] == list(range(10))
    assert "waited at chain.py" in report["headline"]
    assert "for produce, which was paused" in report["headline"]


def test_a_producer_that_is_not_paused_is_only_waited_for(box):
    box.python(FOLDER / "chain.py", "off")
    report = box.report()
    assert not any(map(reports.is_culprit, report["pauses"]))
    wakers = {
        place["woken_by"]
        for place in report["blocked_on"]
        if any("batches.get()" in reports.source(frame) for frame in place["stack"])
    }
    assert wakers == {"produce"}


def test_a_dict_that_two_threads_fight_over(box):
    box.python(FOLDER / "sharing.py")
    shared = box.report()
    box.python(FOLDER / "sharing.py", "apart")
    assert shared["lost_percent"] > 10 * box.report()["lost_percent"]
    assert reports.is_culprit(next(site for site in shared["wait_sites"] if site["stack"]))
    assert "not the problem" not in shared["headline"]
