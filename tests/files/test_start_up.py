"""Start-up is found, said, and left out of everything else. On a fake clock."""

import json

import pytest
from support import made_up, reports
from support.made_up import site

import gilmon
from gilmon.activities import Activity

TWO = {"MainThread": 100, "logger": 101}


def program(start_up, steps, stall=30, early_stall=0, **facts):
    """Imports that release the GIL every 10 ms, and then steps of a stall and two 5 ms ops."""
    holds = [("MainThread", t, t + 9, None) for t in range(early_stall, start_up, 10)]
    stalls = [(0, early_stall, site(3))] * bool(early_stall)
    begins = [start_up + (stall + 10) * step for step in range(steps)]
    stalls += [(t + 4, t + 4 + stall, site(7)) for t in begins] * bool(stall)
    holds += [("MainThread", t + 0.1, t + 1, None) for t in begins]
    holds += [("MainThread", t + stall + 4, t + stall + 5, None) for t in begins]
    holds += [("logger", *row) for row in stalls]
    waits = [("MainThread", *row[:2]) for row in stalls]
    ends = [t + stall + 10 for t in begins]
    return made_up.process(TWO, ends[-1], holds, waits, steps=ends, **facts)


def report_of(folder, process):
    return gilmon.load(made_up.write(folder / "trace.json", process))


@pytest.mark.parametrize("steps", [2, 3, 50])
@pytest.mark.parametrize("start_up", [60, 5000])
def test_the_imports_of_a_whole_program_are_in_no_figure(tmp_path, start_up, steps):
    whole = program(start_up, steps, explicit_steps=False, is_whole_program=True)
    report = report_of(tmp_path, whole)
    data = report.to_dict()
    assert [step["duration_ms"] for step in data["steps"]] == pytest.approx([40] * steps, abs=1.1)
    assert data["step_summary"]["p99_ms"] == pytest.approx(40, abs=0.1)
    assert data["estimates"]["step_without_top_holder_ms"] == pytest.approx(10, abs=0.6)
    assert data["lost_percent"] == pytest.approx(75, abs=1.1)
    (process,) = data["processes"]
    assert process["start_up_ms"] == pytest.approx(start_up, abs=1.1)
    assert process["duration_ms"] == start_up + 40 * steps
    assert "Start-up took" in report.in_full()


@pytest.mark.parametrize(("warm_up", "mean_ms"), [(3000, 40), (200, 60)])
def test_a_first_step_that_the_program_marked_is_start_up_only_if_it_is_far_longer(
    tmp_path, warm_up, mean_ms
):
    data = report_of(tmp_path, program(warm_up, 10)).to_dict()
    assert data["step_summary"]["count"] == len(data["steps"]) == 10
    first = data["steps"][0]
    assert (first["duration_ms"], first["gil_wait_ms"]) == pytest.approx((warm_up + 40, 30))
    assert first["start_up"] == (warm_up == 3000) == (data["step_summary"]["p99_ms"] < 41)
    assert data["step_summary"]["mean_ms"] == pytest.approx(mean_ms, abs=0.01)
    assert data["estimates"]["step_without_gil_wait_ms"] == pytest.approx(mean_ms - 30, abs=0.01)


def test_a_trial_step_before_the_set_up_is_start_up_too(tmp_path):
    ends = [2000, *range(5000, 5801, 40)]
    holds = [("MainThread", end - 5, end - 1, None) for end in ends]
    whole = made_up.process(TWO, 5800, holds, [], steps=ends, is_whole_program=True)
    data = report_of(tmp_path, whole).to_dict()
    assert [step["start_up"] for step in data["steps"]] == [True] * 2 + [False] * 20
    assert data["step_summary"]["mean_ms"] == pytest.approx(40, abs=0.01)


def test_a_first_step_that_is_long_for_the_gil_is_a_step(tmp_path):
    data = report_of(tmp_path, program(3000, 10, stall=0, early_stall=2000)).to_dict()
    assert (data["verdict"], data["processes"][0]["start_up_ms"]) == ("contended", 0)


def test_a_stall_in_start_up_is_not_passed_over_in_silence(box):
    facts = {"explicit_steps": False, "is_whole_program": True}
    made_up.write(box / "trace.json", program(3000, 10, stall=0, early_stall=50, **facts))
    data = json.loads(box.gilmon("report", "trace.json", "--json", "--fail-over", "0.1").out)
    assert data["headline"].startswith("The GIL is not the problem after start-up")
    assert "50 ms of start-up was GIL wait" in reports.message(data, "start_up")
    assert "train.py:3" in reports.message(data, "start_up")


def test_diff_and_the_gate_do_not_depend_on_start_up(box):
    facts = {"explicit_steps": False, "is_whole_program": True}
    made_up.write(box / "cold.json", program(9000, 20, early_stall=4000, **facts))
    made_up.write(box / "warm.json", program(1000, 20, **facts))
    printed = " ".join(box.gilmon("diff", "cold.json", "warm.json").out.split())
    assert printed.startswith("Within the noise: the mean step went from 40 ms to 40 ms")
    assert "from 30 ms to 30 ms a step" in printed
    box.gilmon("report", "cold.json", "--fail-over", "70", status=1)


def test_own_work_that_is_left_out_is_said(tmp_path):
    own_work = [("MainThread", 41, 43, Activity.OWN_WORK)]
    report = report_of(tmp_path, program(0, 10, activities=own_work))
    assert "gilmon's own work took 2.0 ms, and is left out." in report.in_full()
    assert report.to_dict()["processes"][0]["own_work_ms"] == 2


def test_a_merge_and_a_report_align_clocks_alike_whatever_start_up_was(box):
    """The two hosts drift apart, so leaving out a step moves the median."""
    ends = [3000 + 40 * step for step in range(11)]
    for rank, host in enumerate(["here", "elsewhere"]):
        backward = [
            ("MainThread", end - 30, end - 15 - rank * step, Activity.BACKWARD)
            for step, end in enumerate(ends)
        ]
        holds = [("MainThread", end - 5, end - 1, None) for end in ends]
        facts = {"rank": rank, "world_size": 2, "host": host, "backend": "gloo"}
        recorded = made_up.process(
            {"MainThread": 100 + rank},
            ends[-1],
            holds,
            [],
            steps=ends,
            activities=backward,
            start=made_up.START + rank * 10**9,
            **facts,
        )
        made_up.write(box / f"trace.rank{rank}.json", recorded)
    report = box.report("trace.rank0.json", "trace.rank1.json")
    assert sum(step["start_up"] for step in report["steps"]) == 2
    assert report["clocks"][1]["shift_ms"] == pytest.approx(-995)
    box.gilmon("merge", "trace.rank0.json", "trace.rank1.json", "-o", "merged.json")
    assert box.report("merged.json")["clocks"][1]["shift_ms"] == 0
