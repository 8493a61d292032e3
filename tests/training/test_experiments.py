"""Real experiments. benchmarks/experiments.py holds their figures against the real fixes."""

import pytest
from support.sandbox import PROGRAMS

PROGRAM = PROGRAMS / "experiments.py"


def run(box, *arguments):
    result = box.python(PROGRAM, *arguments, "try")
    assert result.notices == []
    report = box.report()
    return result, report, {row["kind"]: row for row in report["experiments"]}


def test_holding_a_logger_back_is_measured_and_replaces_the_estimate(box):
    result, report, tried = run(box, "logger")
    held = tried["hold_back"]
    assert result.json["is_whole"]
    assert (held["thread"], held["apply"], held["skipped"]) == ("logger", None, None)
    assert held["after_ms"] < held["before_ms"]
    assert report["headline"].startswith("Measured: with logger held back")
    best = report["estimates"]["step_without_top_holder_at_best_ms"]
    share = min(held["gain_high_ms"] / held["before_ms"], 1)
    assert best == pytest.approx(report["step_summary"]["mean_ms"] * (1 - share), abs=0.01)

    events = box.events()
    blocks = [event for event in events if event["name"] == "trial: hold_back"]
    steps = {
        e["args"]["label"]: e["ts"] + e["dur"] / 2 for e in events if e.get("cat") == "gil_step"
    }
    under_trial = {n for n, t in steps.items() if any(0 < t - b["ts"] < b["dur"] for b in blocks)}
    assert len(under_trial) >= held["steps"] > 0
    assert under_trial.isdisjoint(step["step"] for step in report["steps"])


def test_the_lines_for_a_convoy_can_be_pasted(box):
    result, _, tried = run(box, "convoy")
    shorter = tried["switch_interval"]
    assert result.json["is_restored"]
    assert "of its usual CPU time" in shorter["message"]
    assert f"\n{shorter['apply']}\n" in box.gilmon("report", "trace.json").out
    assert box.python(PROGRAM, "convoy", shorter["apply"]).json["mean"] < shorter["before_ms"]


@pytest.mark.per_version
@pytest.mark.lengthy
def test_the_collectors_trials_are_undone_and_their_lines_run(box):
    result, _, tried = run(box, "garbage")
    assert result.json["is_restored"]
    assert {kind: row["skipped"] for kind, row in tried.items()} == dict.fromkeys(
        ("gc_freeze", "gc_in_step")
    )
    for row in tried.values():
        assert box.python(PROGRAM, "garbage", row["apply"] or "").json["mean"] > 0
    # Thirty are in use, a period has a hundred steps at most, and ten were frozen.
    assert box.python(PROGRAM, "lasting_cycles", tried["gc_in_step"]["apply"]).json <= 140


@pytest.mark.parametrize("kind", ["queue", "deque"])
def test_a_thread_is_let_go_before_its_bounded_queue_overflows(box, kind):
    result, _, tried = run(box, "bounded", kind)
    assert result.json == 400
    assert tried["hold_back"]["skipped"] == "its queue is bounded, and would have overflowed"


@pytest.mark.thorough
def test_a_backlog_is_not_taken_for_a_gain(box):
    _, _, tried = run(box, "falling_behind")
    shorter = tried["switch_interval"]
    # The logger gets less of a core on a busy machine, so the step can only be longer.
    assert "fell behind" in shorter["skipped"] if shorter["skipped"] else shorter["after_ms"] > 15


def test_threads_that_cannot_be_held_back_are_not_acquitted(box):
    _, report, tried = run(box, "thread_for_each_job")
    assert "come and go" in tried["hold_back"]["skipped"]
    assert "not the problem" not in report["headline"]


@pytest.mark.sanitized
def test_a_producer_is_let_go_and_every_batch_arrives(box):
    result, _, tried = run(box, "producer")
    assert result.json == sum(range(150))
    assert tried["hold_back"]["skipped"] == "MainThread had to wait for it"
    assert tried["hold_back"]["gain_low_ms"] is None


@pytest.mark.sanitized
@pytest.mark.parametrize("taker", ["trainer", "other"])
def test_a_suspect_that_owns_a_lock_hangs_nobody(box, taker):
    result, _, tried = run(box, "lock_owner", taker)
    assert result.json >= 10
    assert tried["hold_back"]["thread"] == "logger"


def test_a_thread_that_is_needed_unseen_is_let_go_at_the_limit(box):
    result, _, tried = run(box, "polled")
    assert result.json == 120
    assert tried["hold_back"]["skipped"] == "the step did not end while it was held back"


@pytest.mark.thorough(after=4)
@pytest.mark.parametrize(
    "how", ["own_setting", "saved_and_restored", "fork", "no_more_steps", "ctrl_c", "end"]
)
def test_a_setting_is_put_back_unless_the_program_has_changed_it(box, how):
    assert box.python(PROGRAM, "interrupted", how, "try").json is True


@pytest.mark.per_version
@pytest.mark.sanitized
@pytest.mark.parametrize("how", ["no_more_steps", "exception", "end"])
def test_a_thread_that_is_held_back_goes_on(box, how):
    assert box.python(PROGRAM, "held", how, "try").json is True


def test_what_the_program_freezes_during_a_trial_stays_frozen(box):
    assert box.python(PROGRAM, "own_freeze", "try").json is True


def test_a_run_that_ends_too_soon_says_how_many_steps_it_needed(box):
    box.python(PROGRAM, "short", 5, "try")
    assert "need at least 120 steps" in " ".join(box.gilmon("report", "trace.json").out.split())
    _, _, tried = run(box, "short", 60)
    assert "the run ended too soon; it needs about" in tried["hold_back"]["skipped"]


def test_gilmon_run_takes_the_option(box):
    program = box.write("import torch\nfor _ in range(3): torch.optim.SGD([torch.ones(1)]).step()")
    box.gilmon("run", "--experiments", program)
    assert "Experiments" in box.gilmon("report", "trace.json").out
    assert "--armed takes no other" in box.refusal("run", "--armed", "--experiments", program)


def two_ranks(box, what):
    ranks = [box.start(PROGRAM, "ranks", what, rank, "try") for rank in (0, 1)]
    return [box.finish(rank) for rank in ranks]


def test_ranks_switch_at_the_same_steps(box):
    first, second = (result.json["off"] for result in two_ranks(box, "collections"))
    assert first == second != []
    assert {row["kind"] for row in box.report()["experiments"]} == {"gc_freeze", "gc_in_step"}


@pytest.mark.thorough
def test_a_holder_on_one_rank_is_tried_for_the_whole_job(box):
    two_ranks(box, "logger")
    best = box.report()["experiments"][0]
    assert (best["kind"], best["thread"], best["skipped"]) == ("hold_back", "logger", None)
    assert best["after_ms"] < best["before_ms"]


def test_a_rank_that_dies_hangs_nobody(box):
    assert two_ranks(box, "leaving")[1].json["mean"] > 0
