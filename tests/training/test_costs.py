"""Real loops in which a wait's length is not its cost. benchmarks/estimates.py times the same
programs with and without their fix."""

import pytest
from support import reports
from support.sandbox import PROGRAMS

import gilmon


def report_of(box, case, steps):
    box.python(PROGRAMS / "costs.py", case, steps)
    # Step 0 is the program's set-up.
    return gilmon.load(box / "trace.json", steps=(1, None)).to_dict()


@pytest.mark.thorough(after=3)
@pytest.mark.parametrize(
    "case", ["rate_limited", "on_an_event", "slow_reader", "on_a_grid", "on_a_loops_timer"]
)
def test_waits_that_something_else_makes_up_for_cost_far_less_than_their_length(box, case):
    report = report_of(box, case, 30)
    assert report["wait_percent"] > 20
    assert report["lost_percent"] < report["wait_percent"] / 2


@pytest.mark.thorough(after=4)
@pytest.mark.parametrize(
    ("case", "via"),
    [
        ("over_a_socket", "prefetch"),
        ("in_a_child", "encoder"),
        ("starved_feeder", "QueueFeederThread"),
        ("polls", "prefetch"),
        ("over_a_pipe", "prefetch"),
        ("awaits_a_thread", "prefetch_0"),
    ],
)
def test_a_wait_is_followed_where_no_lock_shows_the_way(box, case, via):
    report = report_of(box, case, 20)
    top = report["holders"][0]
    assert report["verdict"] == "contended"
    assert reports.is_culprit(top)
    assert top["indirect_wait_ms"] > top["caused_wait_ms"]
    assert via in top["via"]
    assert top["inferred"]
    assert ("multiprocessing.Pipe" in str(report["findings"])) == (case == "starved_feeder")


@pytest.mark.thorough(after=2)
@pytest.mark.parametrize("case", ["collects", "child_collects", "producer_collects"])
def test_a_collection_on_the_path_has_its_line_and_a_promised_step(box, case):
    report = report_of(box, case, 12)
    top = report["holders"][0]
    assert (report["verdict"], top["cause"]) == ("contended", "gc")
    assert reports.is_culprit(top)
    assert (
        report["estimates"]["step_without_top_holder_at_best_ms"]
        < report["step_summary"]["mean_ms"] * 0.75
    )
    assert "calls `gc.collect()` at costs.py" in reports.message(report, "gc")


def test_a_victim_that_queues_behind_the_holder_is_charged_to_it(box):
    report = report_of(box, "queued_behind_the_holder", 30)
    top = report["holders"][0]
    assert (report["verdict"], top["thread"]) == ("contended", "logger")
    assert top["lost_ms"] > top["caused_wait_ms"]
