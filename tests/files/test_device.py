"""What a GPU makes of a stall, on a fake clock. Times are milliseconds."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from support import made_up, reports
from support.made_up import site

import gilmon
from gilmon.activities import Activity, Blocked

THREADS = {"MainThread": 100, "logger": 101, "metrics": 102}
ITEM = site(30, "loss.item()", "python")


def recording(steps, **facts):
    """Each step is a list of what the trainer does, each with its length: "launch", a holder's name
    for a stall, or "wait" for all of the GPU's work."""
    holds, waits, blocks, marks, ends = [], [], [], [], []
    now, launched, dry_since = 0, 0, None
    for step in steps:
        for what, length in step:
            if what == "launch":
                if dry_since is not None:
                    marks.append(("MainThread", dry_since, now + 0.001, Activity.DEVICE_DRY))
                launched, dry_since = now + length, None
            elif what == "wait":
                dry_since = now + length
                if length:
                    blocks.append(("MainThread", now, now + length, ITEM, None))
                    marks.append(("MainThread", launched, now + length, Activity.DEVICE_BUSY))
            elif length:
                holds.append((what, now, now + length, site(7 + len(what), function=what)))
                waits.append(("MainThread", now, now + length))
            now += length
        now += 0.1
        ends.append(now)
    if dry_since is not None:
        marks.append(("MainThread", dry_since, now, Activity.DEVICE_DRY))
    options = {"steps": ends, "activities": marks, "blocks": blocks, "uses_device": True} | facts
    process = made_up.process(THREADS, now, holds, waits, **options)
    process.blocks = replace(process.blocks, kind=np.full(len(blocks), Blocked.DEVICE))
    return process


def report_of(folder, steps, **facts):
    return gilmon.load(made_up.write(folder / "t.json", recording(steps, **facts))).to_dict()


def loss(report):
    return [round(report[key]) for key in ("lost_at_least_percent", "lost_percent")]


def test_a_stall_that_the_gpu_works_through_is_free_and_passes_the_gate(box):
    report = report_of(box.folder, [[("launch", 4.9), ("logger", 30), ("wait", 15)]] * 20)
    assert (report["verdict"], loss(report)) == ("not_contended", [0, 0])
    assert report["headline"].startswith("The GPU is the limit.")
    assert "90% of the time" in reports.message(report, "device_bound")
    assert report["estimates"]["step_without_top_holder_at_best_ms"] == pytest.approx(50, abs=0.01)
    text = box.gilmon("report", "t.json", "--fail-over", 1, "--html", "t.html", "--all").out
    assert "GPU wait" in text
    assert "GPU wait" in (box / "t.html").read_text()


def test_with_no_holder_the_wait_has_its_line_and_is_not_running(tmp_path):
    process = recording([[("launch", 4.9), ("wait", 45)]] * 20)
    process.threads[0].cpu_ns = process.end - process.start
    report = gilmon.load(made_up.write(tmp_path / "t.json", process)).to_dict()
    time = report["time"]
    assert [round(time[f"{key}_ms"]) for key in ("running", "blocked", "device")] == [100, 900, 900]
    assert "train.py:30, waiting for the GPU" in report["headline"]


def test_the_holder_that_leaves_the_gpu_dry_comes_first_and_has_the_only_finding(tmp_path):
    step = [("launch", 4.9), ("metrics", 30), ("wait", 5), ("logger", 10)]
    report = report_of(tmp_path, [step] * 20)
    assert loss(report) == [20, 20]
    lost = [(holder["thread"], round(holder["lost_ms"])) for holder in report["holders"]]
    assert lost == [("logger", 200), ("metrics", 0)]
    assert "metrics" not in json.dumps(report["findings"])
    assert reports.kinds(report) == ["long_hold"]


def test_without_steps_the_same_holds(tmp_path):
    process = recording([[("launch", 4.9), ("metrics", 30), ("wait", 5), ("logger", 10)]] * 20)
    process.steps = process.steps[:0]
    report = gilmon.load(made_up.write(tmp_path / "t.json", process)).to_dict()
    assert loss(report) == [20, 20]
    assert report["holders"][0]["thread"] == "logger"


def between_launches(stall, first_kernels):
    return [
        ("launch", 1),
        ("logger", stall),
        ("launch", 1),
        ("wait", max(first_kernels - stall, 0) + 9.9),
    ]


def test_a_stall_between_launches_is_a_range_if_it_never_varies(tmp_path):
    report = report_of(tmp_path, [between_launches(20, 38)] * 40)
    assert loss(report) == [0, 40]
    assert "cannot tell whether the GPU had work queued" in report["headline"]


@pytest.mark.parametrize("first_kernels", [0, 15, 25, 38])
@pytest.mark.parametrize("seed", range(3))
def test_where_it_varies_the_range_narrows_and_holds_the_truth(tmp_path, first_kernels, seed):
    chance = random.Random(seed)
    stalls = [chance.uniform(5, 35) for _ in range(80)]
    steps = [between_launches(stall, first_kernels) for stall in stalls]
    for step in steps:
        step.append(("launch", chance.uniform(0, 0.3)))
    report = report_of(tmp_path, steps)
    gain = np.maximum(np.array(stalls) - first_kernels, 0).mean()
    truth = 100 * gain / report["step_summary"]["mean_ms"]
    assert report["lost_percent"] >= truth - 0.5
    assert report["lost_at_least_percent"] <= truth + 0.5
    assert (report["verdict"] == "not_contended") == (first_kernels == 38)


def test_one_long_stall_among_free_ones_is_not_explained_away(tmp_path):
    chance = random.Random(0)
    stalls = [chance.uniform(5, 30) for _ in range(80)]
    stalls[50] = 1038
    report = report_of(tmp_path, [between_launches(stall, 38) for stall in stalls])
    assert report["holders"][0]["lost_ms"] == pytest.approx(1000, rel=0.05)


def job_of(folder, ranks):
    for rank, steps in enumerate(ranks):
        facts = {"rank": rank, "world_size": 2, "backend": "nccl", "recording": str(rank)}
        made_up.write(folder / f"trace.rank{rank}.json", recording(steps, **facts))
    return gilmon.load(folder).to_dict()


def test_under_nccl_a_stall_before_the_collective_has_its_cost_and_its_rank(tmp_path):
    calm = [("launch", 2), ("wait", 12.9)]
    waiting, stalled = [("launch", 2), ("wait", 42.9)], [("logger", 30), *calm]
    report = job_of(tmp_path, [[calm, calm, waiting] * 10, [calm, calm, stalled] * 10])
    assert loss(report) == [40, 40]
    late = [(s["step"], s["rank"], s["cause"]) for s in report["stragglers"] if s["late_ms"] > 1]
    assert late == [(step, 1, "gil") for step in range(2, 30, 3)]
    assert len(report["stragglers"]) == 30


def test_a_stall_after_the_collective_delays_the_others_in_the_next_step(tmp_path):
    calm = [("launch", 2), ("wait", 12.9)]
    waiting, stalled = [("launch", 2), ("wait", 42.9)], [*calm, ("logger", 30)]
    report = job_of(tmp_path, [[calm, calm, waiting] * 10, [calm, stalled, calm] * 10])
    assert loss(report) == [40, 40]
    late = {
        (s["step"] % 3, s["rank"], s["cause"]) for s in report["stragglers"] if s["late_ms"] > 1
    }
    assert late == {(2, 1, "gil")}


def test_one_wait_for_the_gpu_that_is_slow_by_chance_clears_no_other_step(tmp_path):
    steps = [[("launch", 0.2), ("logger", 30), ("wait", 0)] for _ in range(30)]
    steps[17] = [("launch", 0.2), ("logger", 29.9), ("wait", 0.1)]
    assert loss(report_of(tmp_path, steps))[1] > 90
