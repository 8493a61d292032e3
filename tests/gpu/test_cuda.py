"""On a real GPU: `python -m pytest tests/gpu`, where a CUDA build of torch is installed."""

import subprocess
import sys

import pytest
from support import reports
from support.sandbox import PROGRAMS, TIMEOUT

import gilmon

ON_GPU = PROGRAMS / "on_gpu.py"


@pytest.fixture(scope="module", autouse=True)
def cuda():
    asking = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if subprocess.run(asking, check=False, timeout=TIMEOUT).returncode:
        pytest.skip("needs a GPU and a CUDA build of torch")


def categories(box):
    return {event.get("cat") for event in box.events()}


def test_the_driver_is_left_for_the_program_to_start(box):
    assert box.gilmon("run", ON_GPU, "untouched").json == [0, False, False]


def test_a_loop_with_real_pinned_copies(box):
    assert box.python(ON_GPU, "pinned").json is True
    report = box.report()
    assert len(report["steps"]) == 24
    assert {"kernel", "gpu_memcpy"} <= categories(box)
    assert any("_pin_memory_loop" in thread["name"] for thread in report["threads"])
    assert "degraded" not in reports.kinds(report)


def test_stepping_and_stopping_do_not_break_a_graphs_capture(box):
    assert box.python(ON_GPU, "captured").json == 2


def test_the_end_of_the_trace_does_not_wait_for_the_gpu(box):
    assert box.python(ON_GPU, "unsynchronised").json is False


def measured(box, *arguments):
    """Returns the percentage of the step that the culprit really costs, and the report."""
    without, step = (box.python(ON_GPU, *arguments, culprit).json for culprit in ("off", "on"))
    return 100 * (1 - without / step), gilmon.load(box / "trace.json", steps=(1, None)).to_dict()


def test_a_loop_that_the_gpu_limits_loses_nothing(box):
    truth, report = measured(box, "logged", 60)
    assert truth < 10 < report["wait_percent"]
    assert report["verdict"] == "not_contended"
    assert "device_bound" in reports.kinds(report)
    assert report["blocked_on"][0]["device"]
    assert "# WAITS" in reports.source(report["blocked_on"][0]["stack"][0])


@pytest.mark.parametrize("loop", [("logged", 2), ("stalled_by_pinning",)])
def test_a_loop_that_starves_the_gpu_gets_a_range_with_the_truth_in_it(box, loop):
    truth, report = measured(box, *loop)
    assert reports.is_culprit(report["holders"][0])
    assert report["lost_at_least_percent"] - 10 < truth < report["lost_percent"] + 10
    assert truth > 30


def test_idle_time_goes_to_the_holder_and_is_what_its_absence_gains(box):
    without, step = (box.python(ON_GPU, "logged", 5, c, "own").json for c in ("off", "on"))
    report = box.report()
    assert reports.is_culprit(report["holders"][report["gpu"]["holders"][0]["holder"]])
    assert report["gpu"]["idle_in_gil_wait_ms"] == pytest.approx(40 * (step - without), rel=0.3)
    assert report["lost_percent"] == pytest.approx(100 * (1 - without / step), abs=10)


def test_one_rank_of_nccl_with_no_backend_given(box):
    assert "nccl" in box.python(ON_GPU, "one_rank").json
    assert len(box.report()["steps"]) == 10
    assert "kernel" in categories(box)
    assert any(event["name"].startswith("nccl:") for event in box.events())
