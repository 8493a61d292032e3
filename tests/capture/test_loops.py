"""Event loops: each kind of freeze is told apart, and a loop that is only idle is acquitted."""

import importlib.util
import json

import pytest
from support import reports
from support.sandbox import PROGRAMS, ROOT

import gilmon

needs_uvloop = pytest.mark.skipif(not importlib.util.find_spec("uvloop"), reason="needs uvloop")
LIBRARIES = [
    pytest.param("asyncio", marks=pytest.mark.per_version),
    pytest.param("uvloop", marks=needs_uvloop),
]


def run(box, case, library="asyncio"):
    lag_ms = box.python(PROGRAMS / "loops/frozen.py", case, library).json["lag_ms"]
    report = box.report()
    (loop,) = report["loops"]
    parts = (loop[f"{kind}_ms"] for kind in ("callback", "gil", "gc", "run_queue"))
    assert sum(parts) == pytest.approx(loop["frozen_ms"], abs=0.01)
    return report, loop, lag_ms


@pytest.mark.thorough(after=10)
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("case", "kind", "cause", "advice"),
    [
        ("native", "callback", "native", "keeps the GIL"),
        ("python", "callback", "python", "to_thread"),
        ("asleep", "callback", "blocked", "asyncio.sleep"),
        ("released", "callback", "native", "to_thread"),
        ("own_poll", "callback", "blocked", "to_thread"),
        ("deep", "callback", "blocked", "asyncio.sleep"),
        ("other_thread", "gil", "blocked", "another process"),
        ("collection", "gc", "gc", "calls `gc.collect()`"),
        ("others_collection", "gc", "gc", "gc.freeze()"),
    ],
)
def test_a_freeze_is_blamed_on_its_line(box, library, case, kind, cause, advice):
    report, loop, lag_ms = run(box, case, library)
    # On a busy machine the loop rightly waits for a core too, and for any length of time.
    worst = next(found for found in loop["causes"] if found["kind"] != "run_queue")
    first = next(f for f in report["findings"] if "waited for a CPU" not in f["message"])
    assert (worst["kind"], worst["cause"]) == (kind, cause)
    assert reports.is_culprit(worst) or case == "others_collection"
    assert loop["freezes"] >= 3
    assert loop["frozen_ms"] == pytest.approx(lag_ms, rel=0.2)
    assert report["headline"].startswith("The event loop on MainThread froze")
    assert "The GIL is not the problem" not in report["headline"]
    assert first["kind"] == "loop_blocked"
    assert advice in first["message"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_loop_without_a_core_blames_no_line(box, library):
    report, loop, _ = run(box, "no_core", library)
    assert loop["causes"][0]["kind"] == "run_queue"
    assert "waited for a CPU" in reports.message(report, "loop_blocked")


@pytest.mark.thorough(after=4)
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", ["awaited", "in_a_thread", "between_loops", "patched_loop"])
def test_look_alikes_are_innocent(box, library, case):
    report, loop, _ = run(box, case, library)
    assert loop["callback_ms"] < 100  # Each of its three waits takes 200 ms or so.
    assert "frozen.py" not in reports.message(report, "loop_blocked")


def test_a_freeze_inside_a_greenlet(box):
    pytest.importorskip("greenlet")
    _, loop, lag_ms = run(box, "in_a_greenlet")
    assert reports.is_culprit(loop["causes"][0])
    assert loop["frozen_ms"] == pytest.approx(lag_ms, rel=0.2)


def test_a_loop_at_the_end_does_not_make_the_rest_start_up(box):
    box.gilmon("run", PROGRAMS / "loops/in_passing.py")
    report = box.report()
    assert report["verdict"] == "contended"
    assert reports.is_culprit(report["holders"][0])


def test_freezes_before_a_listen_are_mentioned_and_can_be_counted(box):
    box.gilmon("run", PROGRAMS / "loops/listening_late.py")
    assert "Before it listened, the event loop froze" in gilmon.load(box / "trace.json").in_full()
    whole = gilmon.load(box / "trace.json", between=(0, None)).to_dict()
    assert reports.is_culprit(whole["loops"][0]["causes"][0])


def test_diff_shows_what_a_fix_did_to_the_freezes(box):
    run(box, "asleep")
    (box / "trace.json").rename(box / "before.json")
    run(box, "awaited")
    changes = json.loads(box.gilmon("diff", "before.json", "trace.json", "--json").out)
    assert changes["before"]["frozen_ms"] > 2 * changes["after"]["frozen_ms"]
    assert box.gilmon("diff", "before.json", "trace.json").out.startswith(
        "Better. The event loop's freezes"
    )


def test_a_rare_long_freeze_comes_before_many_short_ones(box):
    _, loop, _ = run(box, "rare_and_long")
    first, second = loop["causes"][:2]
    assert reports.is_culprit(first)
    assert first["frozen_ms"] < second["frozen_ms"]


def test_freezes_survive_either_format_and_are_drawn(box):
    report, _, _ = run(box, "native")
    box.gilmon("merge", "trace.json", "-o", "again.pftrace")
    assert box.report("again.pftrace")["loops"] == report["loops"]
    # A freeze is named only if most of it was sampled, which in a live run is up to the host.
    box.gilmon("merge", ROOT / "tests/data/v2-loops.json.spool-1", "-o", "trace.json")
    names = [event["name"] for event in box.events() if event.get("cat") == "gil_freeze"]
    assert names == ["Loop frozen: train.py:3", "Loop frozen"]


def test_a_window_has_only_its_own_freezes(box):
    _, loop, _ = run(box, "asleep")
    half = loop["duration_ms"] / 2000
    halves = [
        gilmon.load(box / "trace.json", between=ends).to_dict()["loops"][0]
        for ends in ((None, half), (half, None))
    ]
    assert all(0 < part["frozen_ms"] < loop["frozen_ms"] for part in halves)
    assert sum(part["frozen_ms"] for part in halves) == pytest.approx(loop["frozen_ms"], abs=21)


def test_a_loop_that_is_stuck_when_it_is_killed(box):
    stuck = box.start("-m", "gilmon", "run", PROGRAMS / "loops/stuck.py")
    box.wait_for("stuck")
    running = gilmon.load(box / "trace.json", between=(0.5, None))
    assert reports.is_culprit(running.to_dict()["loops"][0]["causes"][0])
    assert running.tables()["holds"].keys() >= {"tid"}
    stuck.kill()
    stuck.wait()
    assert reports.is_culprit(box.report()["loops"][0]["causes"][0])


def test_a_monitor_sees_a_loop_that_was_running_before_it(box):
    box.python(PROGRAMS / "loops/monitored.py")
    report = box.report("dump.json")
    assert reports.is_culprit(report["loops"][0]["causes"][0])
    assert json.dumps(report).count("start-up") == 0
