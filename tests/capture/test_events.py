"""Every wait, acquire and release of every thread is recorded."""

import itertools
import sys

import pytest
from programs.staging import LONG_US
from support import reports
from support.sandbox import PROGRAMS


@pytest.mark.emulated
def test_every_acquisition_is_counted(box):
    box.python(PROGRAMS / "events/counted_acquisitions.py")
    report = box.report()
    few, many = (reports.thread(report, name)["acquisitions"] for name in ("few", "many"))
    assert many - few == pytest.approx(30_000, abs=2)
    assert report["dropped_events"] == 0


@pytest.mark.emulated
def test_threads_that_ran_before_start_later_or_are_made_by_cpp(box, misbehaving):
    box.python(PROGRAMS / "events/threads_of_every_origin.py", misbehaving)
    report = box.report()
    assert reports.thread(report, "earlier")["held_ms"] > 20
    assert reports.thread(report, "renamed")["acquisitions"] >= 1
    assert reports.thread(report, "made_by_cpp")["acquisitions"] >= 50
    assert "made_by_cpp" in [holder["thread"] for holder in report["holders"][:3]]


def test_thousands_of_short_threads_keep_their_names(box):
    box.python(PROGRAMS / "events/short_threads.py")
    report = box.report()
    assert {t["name"] for t in report["threads"]} >= {
        f"t{w}-{i}" for w in range(30) for i in range(100)
    }
    assert report["dropped_events"] == 0


def test_a_reused_thread_id_is_another_thread(box):
    namespace = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc")
    if box.finish(box.start("true", command=namespace), None).status != 0:
        pytest.skip("cannot make a pid namespace, in which to choose the next id")
    program = PROGRAMS / "events/reused_thread_id.py"
    result = box.finish(box.start(sys.executable, program, command=namespace))
    same = [t for t in box.report()["threads"] if t["tid"] == result.json]
    assert [thread["name"] for thread in same] == ["first", "second"]
    assert all(thread["held_ms"] >= 5 for thread in same)


@pytest.mark.emulated
def test_holds_never_overlap_and_waits_add_up(box):
    box.python(PROGRAMS / "events/many_holds.py")
    holds = sorted(reports.gil_slices(box.events(), "GIL held"), key=lambda event: event["ts"])
    assert len(holds) > 100
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(holds))
    report = box.report()
    blamed = sum(holder["caused_wait_ms"] for holder in report["holders"]) + report["handoff_ms"]
    assert blamed == pytest.approx(
        sum(thread["waited_ms"] for thread in report["threads"]), abs=0.01
    )


@pytest.mark.emulated
def test_one_long_wait_is_one_wait_not_one_for_each_switch_interval(box):
    box.python(PROGRAMS / "events/one_long_wait.py")
    victim = reports.thread(box.report(), "victim")
    assert victim["max_wait_ms"] > 150
    assert victim["waits"] < 10


def test_the_clock_is_time_ns(box):
    result = box.python(PROGRAMS / "events/clock_readings.py")
    base, stamps = result.json
    starts = [
        base + round(hold["ts"] * 1000) for hold in reports.gil_slices(box.events(), "GIL held")
    ]
    for before, after in stamps:
        assert any(before - 1000 <= start <= after + 1000 for start in starts)


def test_an_overflow_is_counted_and_shown(box, misbehaving):
    """The writer is starved of the CPU."""
    box.python(
        PROGRAMS / "events/overflow.py",
        misbehaving,
    )
    report = box.report()
    assert report["dropped_events"] > 0
    assert "dropped_events" in reports.kinds(report)
    seen = 2 * reports.thread(report, "MainThread")["acquisitions"]
    assert seen + report["dropped_events"] == pytest.approx(40_000_000, rel=0.001)


@pytest.mark.emulated
def test_past_the_budget_holds_are_folded_and_the_totals_stay_exact(box):
    box.python(PROGRAMS / "events/past_the_budget.py")
    holds = reports.gil_slices(box.events(), "GIL held")
    report = box.report()
    assert len(holds) < 25_000
    assert reports.thread(report, "MainThread")["acquisitions"] == pytest.approx(500_000, abs=500)
    assert report["holders"][0]["holds"] == 5
    assert (
        sum(hold["dur"] > LONG_US and "past_the_budget.py:" in hold["name"] for hold in holds) == 5
    )


@pytest.mark.thorough
def test_past_the_budget_waits_are_folded_too_and_the_long_ones_stay_whole(box):
    counted = box.python(PROGRAMS / "events/storm.py").json
    events, report = box.events(), box.report()
    assert len(reports.gil_slices(events, "GIL wait")) < counted["all_waits"] / 5
    for key in ("waits", "waited_ms", "acquisitions", "held_ms"):
        total = sum(thread[key] for thread in report["threads"])
        assert total == pytest.approx(counted[f"all_{key}"], rel=0.01)
    victim = reports.thread(report, "victim")["tid"]
    waits = [
        wait for wait in reports.gil_slices(events, "GIL wait") if wait["args"]["tid"] == victim
    ]
    assert sum(wait["dur"] > 45_000 for wait in waits) >= 3
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.8


def test_memory_does_not_grow_while_recording(box):
    result = box.python(PROGRAMS / "events/steady_memory.py")
    assert result.json < 8 << 20
