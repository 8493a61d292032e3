"""`listen`, `monitor` and `calls=True`."""

import importlib.util
import itertools
import json

import pytest
from support import reports
from support.sandbox import PROGRAMS


@pytest.mark.emulated
@pytest.mark.sanitized
def test_a_listener_gets_each_event_in_order(box):
    result = box.python(PROGRAMS / "live/listener_order.py")
    events, count, main, began, ended = result.json
    assert len(events) == count
    times = [time_ns for _, _, time_ns in events]
    assert times == sorted(times)
    assert began <= times[0] <= times[-1] <= ended
    assert sum(event[:2] == ["acquire", main] for event in events) >= 1000
    follows = {"wait": {"acquire"}, "acquire": {"release"}, "release": {"wait", "acquire"}}
    for tid in {tid for _, tid, _ in events}:
        own = [name for name, other, _ in events if other == tid]
        assert all(second in follows[first] for first, second in itertools.pairwise(own))
    assert sum(name == "wait" for name, _, _ in events) >= 5


def test_events_come_while_the_program_runs(box):
    result = box.python(PROGRAMS / "live/listener_while_running.py")
    assert result.json is True


def test_a_raising_listener_stays_and_is_mentioned_once(box):
    result = box.python(PROGRAMS / "live/raising_listener.py")
    assert result.json >= 100
    assert len(result.notices) == 1
    assert "ZeroDivisionError" in result.err


@pytest.mark.per_version
def test_a_slow_listener_holds_up_neither_the_program_nor_its_exit(box):
    box.python(
        PROGRAMS / "live/slow_listener.py",
        timeout=60,
    )


def test_a_listener_may_remove_itself(box):
    result = box.python(PROGRAMS / "live/leaving_listener.py")
    assert (result.json, result.err) == (1, "")


def test_the_listeners_own_use_of_the_gil_dies_down(box):
    result = box.python(PROGRAMS / "live/listener_echoes.py")
    assert result.json <= 12


def test_a_monitors_figures_agree_with_a_trace_beside_it(box):
    result = box.python(PROGRAMS / "live/monitor_beside_trace.py")
    first, second = result.json
    main = reports.thread(box.report(), "MainThread")
    assert first["waited_ms"] == pytest.approx(main["waited_ms"], rel=0.03)
    assert first["max_wait_ms"] == pytest.approx(main["max_wait_ms"], rel=0.03)
    assert first["all_held_ms"] > first["waited_ms"] * 0.8 > 50
    assert second["waited_ms"] == 0
    assert box.files() == ["trace.json"]


@pytest.mark.per_version
def test_long_waits_are_dumped_at_a_limited_rate(box):
    result = box.python(PROGRAMS / "live/limited_dumps.py")
    (dump,) = (box / "gilmon-dumps").iterdir()
    assert dump.name in result.err
    report = box.report(dump, "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert "incomplete" not in reports.kinds(report)


def test_only_the_latest_dumps_are_kept(box):
    result = box.python(PROGRAMS / "live/latest_dumps.py")
    assert len(result.notices) >= 4
    assert len(list((box / "gilmon-dumps").iterdir())) == 2


@pytest.mark.sanitized
def test_a_monitors_disk_is_bounded_and_a_dump_still_has_names_and_stacks(box):
    result = box.python(PROGRAMS / "live/bounded_disk.py")
    assert result.json <= 1 << 20
    report = box.report("last.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert "usleep" in reports.native_names(report["holders"][0]) or report["holders"][0]["syscall"]
    assert report["processes"][0]["duration_ms"] <= 1200
    assert reports.thread(report, "MainThread")


@pytest.mark.emulated
@pytest.mark.sanitized
def test_calls_are_exact(box):
    box.python(PROGRAMS / "live/exact_calls.py")
    names = [event["name"] for event in box.events() if event.get("cat") == "gil_call"]
    assert names.count("leaf (exact_calls.py:6)") == 202
    assert names.count("fail (exact_calls.py:14)") == 2
    assert names.count("len") >= 202


def test_calls_blame_what_is_too_brief_to_sample(box):
    box.python(PROGRAMS / "live/brief_calls.py")
    report = box.report("trace.json", "--victim", "victim")
    assert reports.is_culprit(report["holders"][0])
    assert reports.native_names(report["holders"][0]).endswith("sum")


@pytest.mark.parametrize("order", ["hook first", "trace first"])
@pytest.mark.per_version
def test_calls_leave_a_profile_hook_working(box, order):
    result = box.python(PROGRAMS / "live/profile_hook.py", order)
    assert result.json == [2, True, True]
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.9


@pytest.mark.skipif(not importlib.util.find_spec("coverage"), reason="coverage is not installed")
@pytest.mark.per_version
def test_calls_leave_coverage_working(box):
    program = PROGRAMS / "live/under_coverage.py"
    box.python("-m", "coverage", "run", "--include", program, program)
    box.python("-m", "coverage", "json")
    assert json.loads((box / "coverage.json").read_text())["totals"]["percent_covered"] == 100
    assert any(event["name"].startswith("covered") for event in box.events())
