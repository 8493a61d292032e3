"""Who woke whom, on this interpreter."""

import re
from collections import Counter

import pytest
from support import reports
from support.sandbox import PROGRAMS

PATHS = PROGRAMS / "paths"


@pytest.mark.emulated
def test_each_block_has_its_waker_and_its_line(box):
    assert box.python(PATHS / "primitives.py").out == "interrupted\n"
    found = []
    for place in box.report("trace.json", "--victim", "MainThread")["blocked_on"]:
        own = next((f for f in place["stack"] if f["file"].endswith("primitives.py")), None)
        if own and (label := reports.source(own).partition("  # ")[2].strip()):
            found.append((label, str(place["woken_by"])))
    names = [
        "lock",
        "rlock",
        "event",
        "queue",
        "timed",
        "simple",
        "future",
        "semaphore",
        "join",
        "None",
        "None",
    ]
    assert sorted(found) == sorted(zip(names, names, strict=True))


@pytest.mark.per_version
@pytest.mark.parametrize("how", ["with", "rlock", "steps"])
def test_a_deadlock_is_diagnosed_once_with_both_owners(box, how):
    box.python(PATHS / "deadlock.py", how)
    (hang,) = (f["message"] for f in box.report()["findings"] if f["kind"] == "hang")
    opening = re.sub(r" \(thread \d+\)", "", hang.splitlines()[0])
    assert "saver is blocked on a lock that loader holds" in opening
    assert "loader is blocked on a lock that saver holds" in opening
    assert "onlooker" not in opening


def test_a_block_that_never_ends_is_in_the_trace(box):
    box.python(PATHS / "deadlock.py", "with")
    place, *_ = box.report("trace.json", "--victim", "saver")["blocked_on"]
    assert (reports.source(place["stack"][0]).strip(), place["woken_by"]) == ("with theirs:", None)
    assert place["blocked_ms"] > 1000


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("case", "count", "hops"), [("relay", 2000, 2000), ("ping_pong", 50_000, 1)]
)
def test_the_path_is_followed_through_very_many_threads_and_blocks(box, case, count, hops):
    box.python(PATHS / "crowd.py", case, count)
    (holder,) = filter(reports.is_culprit, box.report()["holders"])
    assert holder["via"] == [f"hop-{index}" for index in range(hops)]
    assert holder["indirect_wait_ms"] > holder["caused_wait_ms"]
    assert (box / "trace.json").stat().st_size < 60 << 20


@pytest.mark.thorough
@pytest.mark.lengthy
def test_blocks_keep_to_their_budget_among_very_many_waits_for_the_gil(box):
    box.python(PATHS / "crowd.py", "ping_pong", 50_000, "preempting")
    (holder,) = filter(reports.is_culprit, box.report()["holders"])
    assert holder["via"] == ["hop-0"]
    assert holder["indirect_wait_ms"] > holder["caused_wait_ms"]
    events = box.events()
    blocks = [event["args"] for event in events if event.get("cat") == "gil_blocked"]
    whole = [block for block in blocks if "blocks" not in block]
    # One of the two threads blocks in each round, whatever the scheduler does.
    assert len(whole) <= 40_000 < sum(block.get("blocks", 1) for block in blocks)
    arrows = Counter(event["cat"] for event in events if event["ph"] == "s")
    assert 0 < arrows["gil_wake"] <= 10_000
    assert 0 < arrows["gil_handoff"] <= 50_000
