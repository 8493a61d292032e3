"""Real trainers that wait for other threads, and look-alikes in which the GIL costs nothing."""

import json

import pytest
from support import reports
from support.compiler import build_library
from support.sandbox import PROGRAMS, ROOT

CHAINS, LOADERS = (PROGRAMS / "paths" / name for name in ("chains.py", "loaders.py"))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("native") / "libback.so", "calling_back.cpp")


def indirect_share(report):
    """How much of the indirect wait went to the culprit."""
    caused = [(h["indirect_wait_ms"], reports.is_culprit(h)) for h in report["holders"]]
    return sum(ms for ms, is_culprit in caused if is_culprit) / sum(ms for ms, _ in caused)


@pytest.mark.thorough(after=13)
@pytest.mark.parametrize(
    ("program", "case", "via"),
    [
        (CHAINS, "prefetch", "prefetch"),
        (CHAINS, "three_hops", "stage1"),
        (CHAINS, "futures", "reader_"),
        (CHAINS, "timeouts", "prefetch"),
        (CHAINS, "logging_lock", "reporter"),
        (CHAINS, "event_loop", "client"),
        (CHAINS, "reads_then_a_lock", "prefetch"),
        (CHAINS, "request_and_reply", "decoder"),
        (CHAINS, "paused_now_and_then", "prefetch"),
        (CHAINS, "replies_in_each_step", "reader_"),
        (CHAINS, "long_hold", "prefetch"),
        (CHAINS, "decoder", ""),
        (LOADERS, "feeder", "QueueFeederThread"),
        (LOADERS, "starved_worker", "DataLoader worker 1"),
        (LOADERS, "pin_memory", "(_pin_memory_loop)"),
    ],
)
def test_the_holder_is_found_behind_the_threads_that_the_trainer_waits_for(
    box, library, program, case, via
):
    box.python(program, case, library)
    report = box.report()
    top, time = report["holders"][0], report["time"]
    assert report["verdict"] == "contended"
    assert reports.is_culprit(top)
    assert top["indirect_wait_ms"] > top["caused_wait_ms"]
    assert indirect_share(report) > 0.75
    assert any(via in name for name in top["via"])
    assert top["inferred"] == (case == "decoder") == ("inferred" in report["headline"])
    assert ("DataLoader worker 0" in report["headline"]) == (case == "feeder")
    total = time.pop("total_ms")
    assert min(time.values()) >= 0
    assert sum(time.values()) == pytest.approx(total)


@pytest.mark.parametrize(
    "case", ["slow_storage", "prefetcher_ahead", "forwarder_with_slack", "unrelated_callbacks"]
)
def test_waits_that_delay_nobody_are_not_charged(box, library, case):
    box.python(CHAINS, case, library)
    report = box.report()
    waited = max(thread["waited_ms"] for thread in report["threads"] if not thread["victim"])
    assert waited > 100
    assert report["time"]["indirect_gil_ms"] < waited / 3
    assert "starved_thread" not in reports.kinds(report)


@pytest.mark.thorough(after=2)
@pytest.mark.parametrize(
    ("program", "case", "pacer"),
    [
        (CHAINS, "long_pipeline_with_slack", "download"),
        (CHAINS, "one_slow_task", "load_"),
        (CHAINS, "progress_reports", "remote"),
        (LOADERS, "pin_memory_with_slack", "DataLoader worker 0"),
    ],
)
def test_waits_on_the_path_cost_nothing_while_a_slower_thread_sets_the_pace(
    box, program, case, pacer
):
    box.python(program, case)
    report = box.report()
    assert report["time"]["indirect_gil_ms"] < report["time"]["blocked_ms"] / 5
    assert f"the work of {pacer}" in report["headline"]


def test_a_slow_dataset_is_not_mistaken_for_the_feeder_that_it_keeps_waiting(box):
    box.python(LOADERS, "slow_dataset")
    report = box.report()
    assert report["blocked_on"][0]["woken_by"] == "DataLoader worker 0"
    assert report["time"]["indirect_gil_ms"] < report["time"]["blocked_ms"] / 2
    assert "data_wait" in reports.kinds(report)


def test_an_innocent_wait_has_its_line_and_the_locks_owner(box):
    box.python(CHAINS, "others_lock")
    place = box.report()["blocked_on"][0]
    assert (place["thread"], place["woken_by"]) == ("MainThread", "evaluator")
    assert "# BLOCKED" in reports.source(place["stack"][0])


def test_a_sleep_has_its_line(box):
    box.python(CHAINS, "prefetcher_ahead")
    place = box.report()["blocked_on"][0]
    assert place["woken_by"] is None
    assert "time.sleep(0.08)" in reports.source(place["stack"][0])


@pytest.mark.parametrize(("case", "is_starved"), [("polling", True), ("busy_trainer", False)])
def test_a_thread_that_the_trainer_starves_matters_only_if_it_may_be_behind(box, case, is_starved):
    box.python(CHAINS, case)
    report = box.report()
    assert ("fetcher waits" in reports.message(report, "starved_thread")) == is_starved
    assert ("starved_thread" in reports.kinds(report)) == is_starved
    assert not (is_starved and "not the problem" in report["headline"])


def test_threads_of_one_role_are_one_row(box):
    box.python(CHAINS, "replicas")
    report = box.report()
    top, (pool,) = report["holders"][0], report["pools"]
    assert reports.is_culprit(top)
    assert top["thread"] == pool["name"] == "Thread-N (replica)"
    assert 8 < top["threads"] <= pool["threads"] == 16 * 8


def test_a_loader_on_threads_has_data_wait_and_a_pool(box):
    box.python(LOADERS, "thread_pool", 1)
    report = box.report()
    pool = report["pools"][0]
    assert "data_wait" in reports.kinds(report)
    assert "_apply_udf" in pool["name"]
    assert pool["stages"][0]["name"].startswith("tokenize")
    assert pool["useful_threads"] > pool["threads"] == 1


def test_a_rank_that_is_late_through_its_prefetcher_is_late_for_the_gil(box):
    box.python(PROGRAMS / "paths" / "late_rank.py")
    late = [(s["rank"], s["cause"]) for s in box.report("trace.json")["stragglers"]]
    assert late.count((1, "gil")) > len(late) / 2


def test_the_prefetch_example_and_its_fix(box):
    box.python(ROOT / "examples" / "prefetch.py", "-o", "before.json")
    box.python(ROOT / "examples" / "prefetch.py", "-o", "after.json", "--fixed")
    change = json.loads(box.gilmon("diff", "before.json", "after.json", "--json").out)
    assert change["after"]["indirect_gil_ms"] < change["before"]["indirect_gil_ms"] / 4
    top = change["holders"][0]
    assert (top["thread"], top["after"]) == ("scorer", None)
    assert top["before"]["indirect_wait_ms"] > top["before"]["caused_wait_ms"]
