"""The hooks on a GPU's calls, over a stand-in for its runtime."""

import errno

import pytest
from support import reports
from support.attaching import attach, needs_ptrace
from support.sandbox import PROGRAMS

HOOKS = PROGRAMS / "device_hooks.py"


def device_places(report):
    return [place for place in report["blocked_on"] if place["device"]]


def assert_the_gpu_is_the_limit(report):
    assert "# WAITS" in reports.source(device_places(report)[0]["stack"][0])
    assert report["time"]["blocked_ms"] >= report["time"]["device_ms"] > 0
    main = reports.thread(report, "MainThread")
    assert report["holders"][0]["lost_ms"] < main["waited_ms"] / 3


@pytest.mark.per_version
@pytest.mark.sanitized
def test_calls_pass_through_unchanged_and_none_is_added(box):
    seen = box.python(HOOKS, "passing_through").json
    assert seen == [[[0, 0, 0, 0, 0, 0, 1, errno.ENODEV], 6]] * 4


@pytest.mark.sanitized
def test_traces_begin_and_end_while_threads_are_in_the_hooks(box):
    assert box.python(HOOKS, "many_threads").notices == []
    assert reports.thread(box.report(), "MainThread")["held_ms"] > 0


@pytest.mark.per_version
def test_a_monitor_sees_a_library_that_is_loaded_later(box):
    box.python(HOOKS, "monitored")
    assert_the_gpu_is_the_limit(box.report())


def visit(box, *options):
    program = box.start(HOOKS, "visited", *options)
    box.wait_for("ready")
    recorder = attach(box, program.pid)
    (box / "go").touch()
    box.finish(program)
    box.finish(recorder)
    return box.report()


def test_an_armed_process_shows_its_waits(box):
    assert_the_gpu_is_the_limit(visit(box, "arm"))


@needs_ptrace
def test_from_outside_a_gpu_job_gets_a_range(box):
    report = visit(box)
    assert report["lost_at_least_percent"] == 0 < report["lost_percent"]
    assert "cannot tell whether the GPU" in report["headline"]


def test_a_wait_that_never_ends_is_still_one_for_the_gpu(box):
    box.python(HOOKS, "never_returning")
    (place,) = device_places(box.report())
    assert place["thread"] == "stuck"
    assert "# WAITS" in reports.source(place["stack"][0])


def test_a_monitor_counts_the_waits_of_autograds_threads(box):
    assert all(30 < percent <= 100 for percent in box.python(HOOKS, "autograd_waits").json)
