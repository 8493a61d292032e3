"""The analysis, on a fake clock."""

import gzip
import json
import re

import pytest
from support import made_up, public_traces, reports
from support.made_up import site, stalled_loop
from support.sandbox import PROGRAMS

import gilmon
from gilmon.activities import Activity

TWO = {"MainThread": 100, "logger": 101}


def report_of(path, process):
    return gilmon.load(made_up.write(path / "trace.json", process)).to_dict()


@pytest.mark.parametrize(
    ("duration", "stalls", "verdict"),
    [
        (1_000, [21], "contended"),
        (10_000, [21], "not_contended"),
        (10_000, [19] * 10, "not_contended"),
        (10_000, [19] * 11, "contended"),
    ],
)
def test_the_verdict(tmp_path, duration, stalls, verdict):
    spans = [(100 * index, 100 * index + stall) for index, stall in enumerate(stalls)]
    holds = [("logger", *span, site(7)) for span in spans]
    process = made_up.process(TWO, duration, holds, [("MainThread", *span) for span in spans])
    assert report_of(tmp_path, process)["verdict"] == verdict


def test_hand_off_alone_is_not_contention(tmp_path):
    process = made_up.process(TWO, 1000, [("logger", 0, 2, site(7))], [("MainThread", 1, 500)])
    report = report_of(tmp_path, process)
    assert (report["verdict"], round(report["handoff_ms"])) == ("not_contended", 498)


def test_the_profilers_own_work_is_nobodys_wait(tmp_path):
    own_work = [("logger", 10, 90, Activity.OWN_WORK)]
    process = made_up.process(
        TWO, 1000, [("logger", 0, 100, site(7))], [("MainThread", 5, 100)], activities=own_work
    )
    report = report_of(tmp_path, process)
    assert round(report["holders"][0]["caused_wait_ms"]) == 15
    assert round(reports.thread(report, "MainThread")["waited_ms"]) == 15


@pytest.mark.parametrize(("stall", "is_said"), [(3, False), (15, True), (90, True)])
def test_the_estimate_of_a_step_that_is_mostly_wait_is_called_cautious(tmp_path, stall, is_said):
    report = gilmon.load(made_up.write(tmp_path / "trace.json", stalled_loop(stall=stall)))
    text = " ".join(report.in_full().split())
    assert "The mean step of" in text
    assert ("It may take less" in text) == is_said


def test_the_headline_and_the_estimates(tmp_path):
    report = report_of(tmp_path, stalled_loop())
    assert report["headline"] == (
        "MainThread lost 75% of its time to the GIL. 100% of that was logger in native code "
        "(crunch, train.py:7), up to 30 ms at a time."
    )
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(10, abs=0.01)


def collecting(tmp_path, every, length):
    collections = [("MainThread", t, t + length, Activity.GC_2) for t in range(0, 1000, every)]
    holds, steps = [("MainThread", 0, 1000, None)], range(100, 1001, 100)
    process = made_up.process(TWO, 1000, holds, [], steps=steps, activities=collections)
    return report_of(tmp_path, process)


def test_the_training_threads_own_long_collections_are_a_cost_and_no_wait(tmp_path):
    report = collecting(tmp_path, 100, 60)
    (holder,) = report["holders"]
    assert (report["verdict"], report["wait_percent"]) == ("contended", 0)
    assert report["headline"].startswith("MainThread lost 60% of its time to garbage collection.")
    assert (holder["cause"], holder["caused_wait_ms"], round(holder["lost_ms"])) == ("gc", 0, 600)
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(40, abs=0.01)
    assert reports.kinds(report) == ["gc"]
    assert "gc.freeze()" in reports.message(report, "gc")


def test_brief_collections_are_where_the_time_went(tmp_path):
    report = collecting(tmp_path, 2, 1.2)
    assert report["verdict"] == "not_contended"
    assert report["headline"].endswith("60% went to garbage collection.")
    assert "They are of new objects" in reports.message(report, "gc")


@pytest.mark.parametrize(("length", "kind"), [(0.05, "convoy"), (2, "long_hold")])
def test_native_calls_are_long_holds_only_if_they_are_long(tmp_path, length, kind):
    spans = [(2 * length * index, (2 * index + 1) * length) for index in range(200)]
    holds = [("logger", *span, site(7)) for span in spans]
    process = made_up.process(TWO, 400 * length, holds, [("MainThread", *span) for span in spans])
    assert reports.kinds(report_of(tmp_path, process)) == [kind]


def test_a_packages_init_file_is_named_with_its_package(tmp_path):
    report = report_of(tmp_path, stalled_loop(place=site(7, file="/project/metrics/__init__.py")))
    assert "metrics/__init__.py:7" in report["headline"]


def test_rare_stalls_are_projected_to_hit_every_step_of_a_large_job(tmp_path):
    steps = list(range(100, 10_001, 100))
    process = made_up.process(
        TWO, 10_000, [("logger", 10, 60, site(7))], [("MainThread", 10, 60)], steps=steps
    )
    projection = report_of(tmp_path, process)["estimates"]["projection"]
    assert {row["ranks"]: round(row["gil_wait_ms"], 2) for row in projection} == {
        ranks: round(50 * (1 - 0.99**ranks), 2) for ranks in (8, 64, 512)
    }


def test_fixing_one_rank_gains_only_until_the_next_is_last(tmp_path):
    """Rank 0 stalls for 30 ms and rank 1 for 20 ms, and then both meet."""
    for rank, stall in enumerate((30, 20)):
        process = made_up.process(
            TWO,
            50,
            [("logger", 0, stall, site(7 + rank))],
            [("MainThread", 0, stall)],
            steps=[45],
            activities=[("MainThread", stall + 10, 42, Activity.COLLECTIVE)],
            rank=rank,
            world_size=2,
            backend="gloo",
            recording=str(rank),
        )
        made_up.write(tmp_path / f"trace.rank{rank}.json", process)
    report = gilmon.load(tmp_path).to_dict()
    assert report["stragglers"] == [
        {"step": 0, "rank": 0, "late_ms": pytest.approx(10), "cause": "gil", "group": [0, 1]}
    ]
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(35, abs=0.01)
    assert report["estimates"]["step_without_gil_wait_ms"] == pytest.approx(15, abs=0.01)


@pytest.mark.parametrize(
    ("others_first", "causes"), [(6, {1: "gil"}), (56, {0: "gil", 1: "other"})]
)
def test_a_stall_at_the_end_of_backward_makes_the_rank_late_for_the_next_step(
    tmp_path, others_first, causes
):
    """Rank 1 waits 50 ms inside its first backward. Rank 0's ends either before that, or with it,
    and then the wait has been paid for and rank 1 is late again for a reason of its own."""
    backwards = [[(2, others_first), (others_first + 3, others_first + 57)]]
    backwards.append([(2, 56), (others_first + 53, others_first + 57)])
    for rank, spans in enumerate(backwards):
        process = made_up.process(
            TWO,
            120,
            [("logger", 6, 56, site(7))] * rank or [("MainThread", 0, 1, None)],
            [("MainThread", 6, 56)] * rank,
            steps=[end + 1 for _, end in spans],
            activities=[("MainThread", *span, Activity.BACKWARD) for span in spans],
            rank=rank,
            world_size=2,
            backend="gloo",
            recording=str(rank),
        )
        made_up.write(tmp_path / f"trace.rank{rank}.json", process)
    late = [s for s in gilmon.load(tmp_path).to_dict()["stragglers"] if s["late_ms"] > 40]
    assert {s["step"]: s["cause"] for s in late if s["rank"] == 1} == causes


def write_ranks(folder, *ranks):
    """Each rank is the arguments of `made_up.process` that differ."""
    for rank, own in enumerate(ranks):
        facts = {"rank": rank, "world_size": len(ranks), "backend": "gloo", "recording": str(rank)}
        holds = [("MainThread", 0, 1, None)]
        process = made_up.process(TWO, holds=holds, waits=[], **facts, **own)
        made_up.write(folder / f"trace.rank{rank}.json", process)
    return gilmon.load(folder).to_dict()


def test_one_ranks_profiler_pause_makes_no_straggler_and_no_slow_step(tmp_path):
    steps = [100, 1200, 1300]
    syncs = [("MainThread", end - 20, end - 10, Activity.COLLECTIVE) for end in steps]
    pause = ("MainThread", 101, 1101, Activity.OWN_WORK)
    waiting = [syncs[0], ("MainThread", 180, 1190, Activity.COLLECTIVE), syncs[2]]
    report = write_ranks(
        tmp_path,
        {"duration": 1300, "steps": steps, "activities": [pause, *syncs]},
        {"duration": 1300, "steps": steps, "activities": waiting},
    )
    assert [round(step["duration_ms"]) for step in report["steps"]] == [100] * 6
    assert [round(late["late_ms"]) for late in report["stragglers"]] == [0] * 3
    assert reports.kinds(report) == []


def test_a_rank_that_is_late_for_a_barrier_after_the_last_step(tmp_path):
    def rank(arrival):
        barrier = ("MainThread", arrival, 2200, Activity.BARRIER)
        return {"duration": 2200, "steps": [100], "activities": [barrier]}

    assert reports.message(write_ranks(tmp_path, rank(2150), rank(150)), "straggler") == (
        "After the last step, rank 0 kept the others waiting in barrier for 2.00 s."
    )


@pytest.mark.parametrize(
    ("facts", "said"),
    [({}, "`join()`"), ({"complete": False}, "it was killed"), ({"error": "NanError"}, "NanError")],
)
def test_only_a_rank_that_left_by_itself_is_told_to_use_join(tmp_path, facts, said):
    ahead, behind = {"duration": 300, "steps": [100, 200]}, {"duration": 110, "steps": [100]}
    text = reports.message(write_ranks(tmp_path, ahead, behind | facts), "rank_stopped")
    assert text.startswith("Rank 1 stopped after step 0")
    assert said in text
    assert ("join" in text) == (not facts)


def test_there_is_no_all_clear_while_a_rank_is_missing(box):
    calm = {"duration": 100, "steps": [100]}
    assert write_ranks(box.folder, calm, calm)["verdict"] == "not_contended"
    (box / "trace.rank1.json").write_bytes(b"")
    report = box.report(".")
    assert report["verdict"] == "unknown"
    assert "there is no trace of rank 1" in report["headline"]
    assert "not in the trace" in box.gilmon("report", ".", "--fail-over", "20").err


def test_diff_tells_lines_of_the_same_text_apart(box):
    def run(name, *lines):
        holds = [("logger", 100 * line, 100 * line + stall, site(line)) for line, stall in lines]
        waits = [("MainThread", *hold[1:3]) for hold in holds]
        made_up.write(box / name, made_up.process(TWO, 1000, holds, waits, steps=[1000]))

    run("before.json", (3, 20), (5, 5))
    run("after.json", (4, 5))
    changes = json.loads(box.gilmon("diff", "before.json", "after.json", "--json").out)["holders"]
    assert [round(change["change_ms"]) for change in changes] == [-20, 0]


@pytest.mark.parametrize(
    "moved",
    [
        site(90),
        site(90, file="/elsewhere/renamed.py"),
        site(90, source="work(faster=True)"),
        site(90, source=""),
    ],
)
def test_diff_follows_moved_code_across_runs_of_different_length(box, moved):
    made_up.write(box / "before.json", stalled_loop(10, 30, holder="Thread-1 (log)"))
    made_up.write(box / "after.json", stalled_loop(70, 12, moved, holder="Thread-5 (log)"))
    result = json.loads(box.gilmon("diff", "before.json", "after.json", "--json").out)
    (change,) = result["holders"]
    assert (result["per"], round(change["change_ms"])) == ("step", -18)
    assert [change[side]["stack"][0]["line"] for side in ("before", "after")] == [7, 90]
    assert "from 30 ms to 12 ms a step" in box.gilmon("diff", "before.json", "after.json").out


def test_diff_keeps_different_code_apart(box):
    made_up.write(box / "before.json", stalled_loop())
    made_up.write(
        box / "after.json", stalled_loop(place=site(7, "other()", "python", function="other"))
    )
    changes = json.loads(box.gilmon("diff", "before.json", "after.json", "--json").out)["holders"]
    assert sorted(round(change["change_ms"]) for change in changes) == [-30, 30]


@pytest.mark.parametrize(("limit", "status"), [("74", 1), ("76", 0)])
def test_the_gate(box, limit, status):
    made_up.write(box / "trace.json", stalled_loop())
    result = box.gilmon("report", "trace.json", "--json", "--fail-over", limit, status=status)
    assert json.loads(result.out)["wait_percent"] == pytest.approx(75, abs=0.01)
    assert bool(result.err) == bool(status)


def test_names_cannot_steer_the_terminal(box):
    name = "[bold red]x[/] \x1b[2J \u202e :smile:"
    made_up.write(box / "trace.json", stalled_loop(holder=name, place=site(7, name, function=name)))
    box.env |= {"PYTHONIOENCODING": "ascii"}
    printed = box.gilmon("report", "trace.json", "--all").out
    assert "[bold red]x[/] \\x1b[2J \\u202e :smile:" in printed
    assert not re.search("[\x00-\x09\x0b-\x1f]", printed)
    assert box.report()["holders"][0]["thread"] == name


def test_a_report_needs_neither_torch_nor_the_native_core(box):
    made_up.write(box / "trace.json", stalled_loop())
    result = box.python(PROGRAMS / "analysis/report_without_extras.py")
    assert "native core" in result.json[0]
    assert result.json[1] == "contended"


def public(name):
    return json.loads(gzip.decompress((public_traces.FOLDER / name).read_bytes()))


@public_traces.needed
def test_only_a_wait_before_the_next_launch_explains_a_bubble(box):
    name = "2021_v100_resnet50.json.gz"
    trace = public(name)
    origin = public_traces.profiler_steps(trace)[0]["ts"]
    launches = {
        e["args"]["correlation"]: e for e in trace["traceEvents"] if e.get("cat") == "Runtime"
    }
    work = sorted(
        (e for e in trace["traceEvents"] if e.get("cat") in ("Kernel", "Memcpy", "Memset")),
        key=lambda e: e["ts"],
    )
    busy_until, bubbles = work[0]["ts"], []
    for kernel in work:
        launch = launches[kernel["args"]["correlation"]]
        bubbles.append((launch["ts"] - busy_until, busy_until - origin, launch["tid"]))
        busy_until = max(busy_until, kernel["ts"] + kernel["dur"])
    length, start, tid = max(bubbles)
    # The wait begins 5 ms before the GPU runs dry, and ends half way to the next launch.
    stall = (start / 1000 - 5, (start + length / 2) / 1000)
    inside = [
        min(t + n, stall[1] * 1000) - max(t, stall[0] * 1000) for n, t, by in bubbles if by == tid
    ]
    for waiter, expected in ((tid, sum(us for us in inside if us > 0) / 1000), (12345, 0)):
        made_up.write(box / "gil.json", public_traces.recording_for(trace, [stall], waiter))
        box.gilmon("merge", public_traces.FOLDER / name, "gil.json", "-o", "merged.json")
        report = box.report("merged.json")
        assert report["gpu"]["idle_in_gil_wait_ms"] == pytest.approx(expected, abs=0.01)
        assert [report["holders"][row["holder"]]["thread"] for row in report["gpu"]["holders"]] == [
            "logger"
        ] * (expected > 0)


@public_traces.needed
def test_nccl_kernels_tell_who_came_last(box):
    inside = {}
    for rank in (0, 1):
        name = f"2023_nccl_rank{rank}.json.gz"
        trace = public(name)
        step = public_traces.profiler_steps(trace)[0]
        kernels = [e for e in trace["traceEvents"] if e.get("name", "").startswith("ncclKernel")]
        busy = {
            us
            for e in kernels
            if e["ts"] < step["ts"] + step["dur"]
            for us in range(e["ts"], e["ts"] + int(e["dur"]))
        }
        inside[rank] = len(busy) / 1000
        made_up.write(
            box / "gil.json",
            public_traces.recording_for(trace, [(1, 61)] if rank == 0 else [(1, 2)]),
        )
        box.gilmon(
            "merge", public_traces.FOLDER / name, "gil.json", "-o", f"out/trace.rank{rank}.json"
        )
    report = box.report("out")
    first = report["stragglers"][0]
    assert (first["step"], first["rank"]) == (551, min(inside, key=inside.get))
    assert first["late_ms"] == pytest.approx(abs(inside[0] - inside[1]), abs=0.01)
    assert first["cause"] == ("gil" if first["rank"] == 0 else "other")
    assert "ranks 2-127" in reports.message(report, "incomplete")
    box.gilmon("merge", "out", "-o", "job.json")
    assert box.report("job.json")["stragglers"] == report["stragglers"]


def test_slow_work_shows_progress_on_a_terminal_and_nowhere_else(box):
    for rank in range(3):
        process = stalled_loop(rank=rank, world_size=3, recording=str(rank))
        made_up.write(box / f"trace.rank{rank}.json", process)
    box.env["TERM"] = "xterm"
    program = PROGRAMS / "analysis/slow_work.py"
    assert box.python(program).err == ""
    on_terminal = box.python(
        "-c", f"import pty, sys; pty.spawn([sys.executable, {str(program)!r}])"
    )
    assert "Reading ranks" in on_terminal.out


def test_ranks_that_take_turns_to_be_late_keep_no_tick(tmp_path):
    """Each step takes 100 ms: rank 0 waits for the GIL in every other, and rank 1 sleeps."""
    starts = range(0, 2000, 100)
    for rank in (0, 1):
        late = starts[rank::2]
        stalls = [(start + 1, start + 96) for start in late if rank == 0]
        process = made_up.process(
            TWO,
            2000,
            [("MainThread", 0, 0.5, None), *(("logger", *stall, site(7)) for stall in stalls)],
            [("MainThread", *stall) for stall in stalls],
            steps=[start + 100 for start in starts],
            activities=[
                (
                    "MainThread",
                    start + (97 if start in late else 2),
                    start + 99,
                    Activity.COLLECTIVE,
                )
                for start in starts
            ],
            rank=rank,
            world_size=2,
            backend="gloo",
            recording=str(rank),
        )
        made_up.write(tmp_path / f"trace.rank{rank}.json", process)
    assert gilmon.load(tmp_path).to_dict()["lost_percent"] == pytest.approx(47.5, abs=1)
