"""Programs with a known answer get that answer."""

import re
from collections import Counter

import pytest
from support import reports
from support.sandbox import PROGRAMS


def stalls(box, *arguments):
    result = box.python(PROGRAMS / "stalls.py", *arguments)
    return result, box.report("trace.json", "--victim", "victim")


@pytest.mark.thorough(after=12)
@pytest.mark.parametrize(
    ("case", "cause", "finding"),
    [
        ("blocking_call", "blocked", "long_hold"),
        ("full_pipe", "blocked", "long_hold"),
        ("brief_holds", "native", "long_hold"),
        ("json_parse", "native", "long_hold"),
        ("pickle_plan", "native", "long_hold"),
        ("regex", "native", "long_hold"),
        ("fork", "native", "long_hold"),
        ("collection", "gc", "gc"),
        ("convoy", "python", "convoy"),
    ],
)
@pytest.mark.parametrize("mode", ["samples", "calls"])
def test_the_line_the_cause_and_the_finding(box, case, cause, finding, mode):
    _, report = stalls(box, case, mode)
    top = report["holders"][0]
    assert report["verdict"] == "contended"
    assert reports.share(report) >= 0.9
    assert (top["thread"], top["cause"]) == ("worker", cause)
    assert reports.kinds(report)[0] == finding


def test_holds_shorter_than_the_sampling_interval_are_not_left_unknown(box):
    _, report = stalls(box, "holds_between_samples")
    assert reports.is_culprit(report["holders"][0])
    assert reports.share(report) >= 0.7


@pytest.mark.per_version
def test_rank_is_by_wait_caused_not_by_time_held(box):
    result, report = stalls(box, "decoy")
    assert reports.thread(report, "decoy")["held_ms"] > reports.thread(report, "worker")["held_ms"]
    assert reports.share(report, lambda holder: holder["thread"] == "decoy") == 0
    assert not result.json["interrupted"]
    # The victim's clock also counts its wake-up from sleep, and so any wait for a core.
    victim, late_ms = reports.thread(report, "victim"), result.json["late_ms"]
    assert 0.9 * (late_ms - victim["run_queue_ms"]) < victim["waited_ms"] < 1.1 * late_ms


def test_a_slow_fork_handler_is_not_the_fork(box):
    box.python(PROGRAMS / "blame/slow_fork_handler.py")
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.8


@pytest.mark.per_version
def test_a_collection_has_its_generation_and_its_own_slices(box):
    _, report = stalls(box, "collection")
    assert report["holders"][0]["generation"] == 2
    assert any(event["name"] == "GC, generation 2" for event in box.events())


def test_the_victims_side_counts_reacquires_by_line(box):
    _, report = stalls(box, "convoy")
    site = report["wait_sites"][0]
    assert "time.sleep" in reports.source(site["stack"][0])
    assert site["waits"] >= 0.7 * reports.thread(report, "victim")["waits"]
    assert "the whole switch interval" in reports.message(report, "convoy")


@pytest.mark.emulated
def test_an_ordinary_lock_is_not_the_gil(box):
    box.python(PROGRAMS / "stalls.py", "ordinary_lock")
    assert box.report()["verdict"] == "not_contended"
    assert box.gilmon("report", "trace.json").out.startswith("The GIL is not the problem")


def test_the_run_queue_is_not_the_gil(box):
    box.python(PROGRAMS / "stalls.py", "one_core")
    report = box.report()
    assert report["verdict"] == "not_contended"
    assert "cpu_starved" in reports.kinds(report)
    assert len(report["processes"][0]["cpus"]) == 1


@pytest.mark.emulated
def test_lines_are_right_in_generators_coroutines_and_odd_files(box):
    box.python(PROGRAMS / "blame/odd_frames.py")
    holders = box.report("trace.json", "--victim", "victim")["holders"]
    places = {(h["stack"][0]["function"], h["stack"][0]["line"]) for h in holders[:3]}
    assert places == {("generator", 9), ("coroutine", 14), ("größe", 701)}
    assert "<模块 😀>" in {holder["stack"][0]["file"] for holder in holders[:3]}


@pytest.mark.per_version
def test_a_generator_with_no_python_caller_is_blamed(box):
    box.python(PROGRAMS / "blame/driven_generator.py")
    holder = box.report("trace.json", "--victim", "victim")["holders"][0]
    assert reports.is_culprit(holder)
    assert [frame["function"] for frame in holder["stack"]] == ["generator"]


@pytest.mark.emulated
def test_a_deep_recursion_keeps_both_its_ends(box):
    box.python(PROGRAMS / "blame/deep_recursion.py")
    stack = box.report("trace.json", "--victim", "victim")["holders"][0]["stack"]
    assert (stack[0]["function"], stack[-1]["function"]) == ("dive", "_bootstrap")


@pytest.mark.per_version
def test_code_that_is_freed_and_made_again_is_never_mistaken(box):
    box.python(PROGRAMS / "blame/recycled_code.py")
    holders = box.report("trace.json", "--victim", "victim")["holders"]
    made = {(f["file"], f["line"]) for h in holders for f in h["stack"][:1] if "<made" in f["file"]}
    assert made == {(f"<made {number}>", number + 1) for number in range(1, 41)}


@pytest.mark.per_version
def test_a_long_hold_is_not_blamed_on_the_code_that_had_the_address_before(box):
    box.python(PROGRAMS / "blame/replaced_code.py")
    holders = box.report("trace.json", "--victim", "victim")["holders"]
    files = {frame["file"] for holder in holders for frame in holder["stack"][:1]}
    assert files >= {f"<new {number}>" for number in range(1, 5)}


@pytest.mark.per_version
def test_only_stacks_that_existed_are_sampled(box):
    box.python(PROGRAMS / "blame/quick_calls.py")
    (stored,) = (e["args"] for e in box.events() if e["name"] == "gilmon_process")
    held_ns = Counter()
    for event in box.events():
        numbers = list(map(int, event.get("args", {}).get("blame", "").split()))
        for held, site in zip(numbers[2::4], numbers[3::4], strict=True):
            frames = [stored["frames"][index] for index in stored["sites"][site].get("stack", [])]
            if frames and frames[0]["file"].endswith("quick_calls.py"):
                called = frames[0]["function"]
                is_real = called in ("work", "<module>") or (
                    len(frames) > 1 and f"{called}(" in reports.source(frames[1])
                )
                held_ns[is_real, stored["sites"][site].get("cause")] += held
    # Three reads can agree by chance, a few times in a hundred thousand.
    assert sum(ns for (is_real, _), ns in held_ns.items() if not is_real) < held_ns.total() / 500
    report = box.report("trace.json", "--victim", "victim")
    # How much goes unsampled is up to the host, which can take the sampler's core away.
    sampled = [holder for holder in report["holders"] if holder["stack"]]
    assert {holder["cause"] for holder in sampled[:3]} == {"python"}
    assert reports.share(report, lambda holder: holder["cause"] == "python") > 0.5


def test_a_native_thread_is_not_named_after_the_one_that_started_it(box):
    box.python(PROGRAMS / "blame/native_caller.py")
    names = sorted(re.sub(r"\d+", "N", thread["name"]) for thread in box.report()["threads"])
    assert names == ["MainThread", "decoder", "native thread N"]
