"""`monitor.totals()`."""

import itertools
import math
import os

import pytest
from support import reports
from support.sandbox import PROGRAMS, TIMEOUT


def run(box, case):
    return box.python(PROGRAMS / "live/totals.py", case).json


@pytest.mark.per_version
def test_the_holders_are_those_of_a_report(box):
    result = run(box, "culprits")
    totals, report = result["totals"], result["report"]
    for cause in ("blocked", "native", "python", "gc"):
        ours, theirs = (
            next(h for h in data["holders"] if h["cause"] == cause) for data in (totals, report)
        )
        assert ours.keys() >= theirs.keys()
        assert ours["thread"] == theirs["thread"]
        assert ours["caused_wait_ms"] == pytest.approx(theirs["caused_wait_ms"], rel=0.25)
        assert cause == "gc" or f"# {cause}" in reports.source(ours)
        assert cause != "blocked" or "nanosleep" in ours["syscall"]
    for key in ("waited_ms", "held_ms"):
        ours, theirs = (reports.thread(data, "worker")[key] for data in (totals, report))
        assert ours == pytest.approx(theirs, rel=0.01, abs=1)


def test_freeing_has_the_same_cause_as_in_a_report(box):
    for data in run(box, "freeing").values():
        lines = (h for h in data["holders"] if h["stack"] and h["cause"] != "gc")
        rebinding = next(h for h in lines if "# dealloc" in reports.source(h["stack"][0]))
        assert rebinding["cause"] == "dealloc"
        assert any(h["native"] for h in data["holders"] if h["cause"] == "gc")


def test_a_call_that_begins_by_freeing_has_the_cause_of_most_of_its_time(box):
    holder = run(box, "freeing_first")["holders"][0]
    assert reports.is_culprit(holder)
    assert holder["cause"] == "native"


def test_reading_resets_nothing_and_steals_nothing(box):
    result = run(box, "readers")
    readings, stats = result["readings"], result["stats"]
    assert readings[0].keys() == stats[0].keys() | {"threads", "wait_histogram", "holders"}
    for earlier, later in itertools.pairwise(readings):
        assert all(earlier[key] <= later[key] for key in stats[0] if key != "wait_percent")
        buckets = zip(earlier["wait_histogram"], later["wait_histogram"], strict=True)
        assert all(old["count"] <= new["count"] for old, new in buckets)
    last = readings[-1]
    assert last["waited_ms"] == pytest.approx(sum(s["waited_ms"] for s in stats), abs=1)
    assert last["wait_histogram"][-1] == {"le_ms": math.inf, "count": last["waits"]}
    counts = {bucket["le_ms"]: bucket["count"] for bucket in last["wait_histogram"]}
    assert counts[10] <= last["waits"] - 5
    assert sum(h["caused_wait_ms"] for h in last["holders"]) <= last["all_waited_ms"]


def test_a_stall_counts_while_it_goes_on(box):
    for number, totals in enumerate(run(box, "going_on"), 1):
        assert reports.thread(totals, "worker")["held_ms"] >= 199 * number
        assert totals["waited_ms"] >= 150 * number
        assert reports.is_culprit(totals["holders"][0])
        assert totals["holders"][0]["caused_wait_ms"] >= 150 * number


def test_with_steps_only_the_trainers_waits_are_blamed(box):
    totals = run(box, "trainer")
    assert reports.thread(totals, "bystander")["waited_ms"] > 150
    assert [thread["name"] for thread in totals["threads"] if thread["victim"]] == ["MainThread"]
    assert sum(holder["caused_wait_ms"] for holder in totals["holders"]) <= totals["waited_ms"] + 20


def test_a_signal_handler_may_read_and_numpy_stays_out(box):
    assert run(box, "in_a_handler") == ["worker", False]


def test_a_reader_is_told_that_another_thread_stopped_the_monitor(box):
    assert run(box, "stopped_meanwhile") == ["the monitor has stopped."]


def test_ended_threads_share_rows_and_lose_no_time(box):
    totals = run(box, "churn")
    jobs = [thread for thread in totals["threads"] if thread["name"] != "MainThread"]
    assert len(jobs) <= 101
    assert sum(thread["threads"] for thread in jobs) == 600
    assert sum(thread["held_ms"] for thread in jobs) >= 600


@pytest.mark.thorough
@pytest.mark.lengthy
def test_a_long_monitor_stays_bounded(box):
    seconds = float(os.environ.get("GILMON_STRESS_SECONDS", "10"))
    result = box.python(PROGRAMS / "live/long_monitor.py", seconds, timeout=seconds + TIMEOUT).json
    print(result)
    assert result["rows"][0] <= 200
    assert result["rows"][1] == 20
    # The rings' pages come and go with the writer's delays.
    assert min(result["resident_mib"][-3:]) <= max(result["resident_mib"][:3]) + 8
