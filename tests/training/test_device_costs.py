"""Real loops over a stand-in GPU. benchmarks/costs.py times them with and without their fix."""

import pytest
from support import reports
from support.sandbox import PROGRAMS

import gilmon


def report_of(box, case, *options):
    box.python(PROGRAMS / "device_costs.py", case, 30, *options)
    # Step 0 is the program's set-up.
    return gilmon.load(box / "trace.json", steps=(1, None)).to_dict()


@pytest.mark.parametrize(
    "case",
    [
        "bound",
        "bound hip",
        "waits_in_a_copy",
        "fills_the_queue",
        "waits_every_tenth_step",
        "waits_for_the_step_before",
    ],
)
def test_waits_that_the_gpu_works_through_cost_far_less_than_their_length(box, case):
    report = report_of(box, *case.split())
    assert report["wait_percent"] > 20
    assert report["lost_percent"] < report["wait_percent"] / 3
    place = report["blocked_on"][0]
    assert place["device"]
    assert "gpu" in reports.source(place["stack"][0])
    assert report["time"]["device_ms"] > report["time"]["running_ms"]
    assert any(event["name"].startswith("Waiting for the GPU at ") for event in box.events())


@pytest.mark.thorough(after=4)
@pytest.mark.parametrize(
    "case",
    [
        "starved",
        "before_unseen_launches",
        "before_a_long_copy",
        "evaluates_every_tenth_step",
        "between_launches_and_dry",
        "waits_for_the_step_before_and_starves",
    ],
)
def test_a_wait_that_may_have_left_the_gpu_dry_is_never_cleared(box, case):
    report = report_of(box, case)
    assert report["verdict"] == "contended"
    assert reports.is_culprit(report["holders"][0])
    assert report["lost_percent"] > 0.7 * report["wait_percent"] > report["lost_at_least_percent"]
    assert "device_bound" not in reports.kinds(report)


@pytest.mark.parametrize(
    "case", ["stalls_its_prefetcher", "asks_for_the_next_batch_late", "uneven_steps"]
)
def test_a_busy_gpu_does_not_excuse_a_wait_that_costs_in_another_way(box, case):
    report = report_of(box, case)
    assert reports.is_culprit(report["holders"][0])
    assert report["lost_percent"] > report["wait_percent"] / 2


def test_of_two_holders_the_one_that_leaves_the_gpu_dry_is_blamed(box):
    report = report_of(box, "two_holders")
    top = report["holders"][0]
    harmless = next(holder for holder in report["holders"] if holder["thread"] == "metrics")
    assert reports.is_culprit(top)
    assert top["caused_wait_ms"] < harmless["caused_wait_ms"]
    assert report["lost_at_least_percent"] > 0


def test_a_thread_that_waits_for_the_gpu_with_the_gil_is_told_the_fix(box):
    report = report_of(box, "saves_with_the_gil")
    assert reports.is_culprit(report["holders"][0])
    assert "`.cpu()`" in reports.message(report, "device_wait_with_gil")
    assert "another process" not in str(report["findings"])


def test_a_stall_that_outlasts_a_full_queue_costs_the_rest_of_its_length(box):
    """The queue has work for a third of each stall."""
    report = report_of(box, "outlasts_a_full_queue")
    assert reports.is_culprit(report["holders"][0])
    assert report["lost_percent"] > report["wait_percent"] / 2
    assert report["lost_at_least_percent"] < 0.8 * report["wait_percent"]
