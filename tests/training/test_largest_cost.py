"""The headline goes to the largest cost, whatever that is."""

import pytest
from support import reports
from support.sandbox import PROGRAMS

import gilmon


def report_of(box, *case):
    box.python(PROGRAMS / "symptoms/largest_cost.py", *case)
    return box.report()


@pytest.mark.parametrize(
    ("work", "manner"), [("hashing", "running without the GIL"), ("sleeping", "asleep or in I/O")]
)
def test_a_wait_for_a_thread_that_does_without_the_gil_has_that_threads_line(box, work, manner):
    report = report_of(box, "in_a_pool", work)
    line = report["blocked_on"][0]["wakers_stack"][0]
    assert "# CULPRIT" in reports.source(line)
    assert f"was mostly {manner}, at largest_cost.py:{line['line']}." in report["headline"]


def test_no_line_is_named_if_none_has_most_of_that_threads_time(box):
    report = report_of(box, "in_a_pool", "scattered")
    assert report["blocked_on"][0]["woken_by"] == "download_0"
    assert report["blocked_on"][0]["wakers_stack"] == []


def test_a_threads_usual_line_is_not_blamed_for_another_job_that_it_did(box):
    usual, rare = report_of(box, "with_a_rare_job")["blocked_on"][:2]
    assert "# CULPRIT" in reports.source(usual["wakers_stack"][0])
    assert (rare["woken_by"], rare["wakers_stack"]) == ("download_0", [])
    in_that_step = gilmon.load(box / "trace.json", steps=(10, 11)).to_dict()["blocked_on"][0]
    assert (in_that_step["stack"], in_that_step["wakers_stack"]) == (rare["stack"], [])


def test_a_slow_step_is_named_after_the_call_that_has_its_time(box):
    message = reports.message(report_of(box, "with_evaluation"), "slow_steps")
    assert "under with_evaluation > evaluate" in message


def test_one_long_sleep_comes_before_several_brief_ones(box):
    report = report_of(box, "with_one_long_sleep")
    assert "# CULPRIT" in reports.source(report["blocked_on"][0]["stack"][0])
