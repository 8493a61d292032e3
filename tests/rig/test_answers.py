"""gilmon's answers on torch's real CUDA build, against the programs' own clocks."""

from pathlib import Path

import pytest
from support import reports

TRACED = Path(__file__).with_name("traced.py")
MODES = "eager", "compiled", "graphs"


def run(box, name, mode="eager"):
    """Returns the percentage of the step that the culprit really costs, and the report."""
    without, _ = box.python(TRACED, name, mode, "off").json
    step, cupti = box.python(TRACED, name, mode, "on").json
    assert bool(cupti) == (name == "profiled")
    return 100 * (1 - without / step), box.report()


def assert_waits_at_its_line(report, thread="MainThread"):
    assert report["blocked_on"][0]["device"]
    place = next(place for place in report["blocked_on"] if place["thread"] == thread)
    assert place["device"]
    assert any("# WAITS" in reports.source(frame) for frame in place["stack"])


@pytest.mark.parametrize(
    ("name", "mode"), [*(("bound", m) for m in MODES), ("profiled", "compiled")]
)
def test_a_stall_that_the_gpu_works_through_is_free(box, name, mode):
    truth, report = run(box, name, mode)
    assert truth < 10 < report["wait_percent"]
    assert report["verdict"] == "not_contended"
    assert "device_bound" in reports.kinds(report)
    assert_waits_at_its_line(report)


@pytest.mark.parametrize("mode", MODES)
def test_a_stall_that_leaves_it_dry_costs_in_full(box, mode):
    truth, report = run(box, "dry", mode)
    assert reports.is_culprit(report["holders"][0])
    assert report["lost_percent"] == pytest.approx(truth, abs=10)
    assert report["lost_at_least_percent"] <= truth + 10


def test_a_stall_just_before_launches_that_no_hook_sees_is_not_cleared(box):
    truth, report = run(box, "before_tritons_kernels")
    assert truth > 40
    assert report["lost_percent"] == pytest.approx(truth, abs=10)


def test_saving_a_cuda_tensor_gets_the_fix_that_works(box):
    truth, report = run(box, "saving")
    assert truth > 15
    assert reports.is_culprit(report["holders"][0])
    assert "`.cpu()`" in reports.message(report, "device_wait_with_gil")


def test_autograds_wait_on_a_full_queue_is_one_for_the_gpu(box):
    box.python(TRACED, "long_backward", "eager", "off")
    report = box.report()
    assert_waits_at_its_line(report, "pt_autograd_0")
    assert "device_bound" in reports.kinds(report)


def test_under_nccl_the_late_rank_is_known_for_every_step(box):
    means = []
    for culprit in ("off", "on"):
        ranks = []
        for rank in "01":
            box.env["RANK"] = rank
            ranks.append(box.start(TRACED, "late_rank", "ranks", culprit))
        means.append([box.finish(rank).json[0] for rank in ranks][1])
    report = box.report()
    late = {row["step"]: (row["rank"], row["cause"]) for row in report["stragglers"]}
    assert [late[step] for step in range(2, 30, 3)] == [(1, "gil")] * 10
    assert report["lost_percent"] == pytest.approx(100 * (1 - means[0] / means[1]), abs=10)
    assert reports.is_culprit(report["holders"][0])
