"""On a real GPU: `python -m pytest tests/gpu`, where a CUDA build of torch is installed."""

import subprocess
import sys

import pytest
from support import reports
from support.sandbox import PROGRAMS, TIMEOUT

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


def test_muting_and_stopping_do_not_break_a_graphs_capture(box):
    assert box.python(ON_GPU, "captured").json == 3
    assert "profiler_budget" in reports.kinds(box.report())


def test_the_end_of_the_trace_does_not_wait_for_the_gpu(box):
    assert box.python(ON_GPU, "unsynchronised").json is False


def test_idle_time_goes_to_the_holder_and_is_what_its_absence_gains(box):
    without = box.python(ON_GPU, "idle", "off").json
    with_holder, report = box.python(ON_GPU, "idle", "on").json, box.report()
    assert reports.is_culprit(report["holders"][report["gpu"]["holders"][0]["holder"]])
    assert report["gpu"]["idle_in_gil_wait_ms"] == pytest.approx(with_holder - without, rel=0.3)


def test_one_rank_of_nccl_with_no_backend_given(box):
    assert "nccl" in box.python(ON_GPU, "one_rank").json
    assert len(box.report()["steps"]) == 10
    assert "kernel" in categories(box)
    assert any(event["name"].startswith("nccl:") for event in box.events())
