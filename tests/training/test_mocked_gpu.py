"""What would go wrong on a GPU, as far as a mock can show it. tests/gpu has the real thing."""

import importlib.util
from pathlib import Path

import pytest
from support import reports
from support.compiler import NATIVE, build
from support.sandbox import PROGRAMS

MOCKED = PROGRAMS / "mocked_gpu.py"


def test_beside_a_gpu_no_profiler_is_started_and_the_driver_is_left_alone(box):
    assert box.python(MOCKED, "beside_a_driver").json == []
    report = box.report()
    assert len(report["steps"]) == 3
    assert "torch.profiler.profile" in reports.message(report, "profiler")


@pytest.fixture(scope="module")
def eight_devices(tmp_path_factory):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    output = tmp_path_factory.mktemp("devices") / "libdevices.so"
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-I", torch / "include"]
    return build(output, *flags, NATIVE / "mock_devices.cpp", torch / "lib/libc10.so")


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize("marks", ["steps", "no steps"])
def test_autograds_idle_threads_dilute_no_share(box, eight_devices, marks):
    box.python(MOCKED, "device_threads", eight_devices, marks)
    report = box.report()
    idle = [t for t in report["threads"] if t["victim"] and t["name"].startswith("pt_autograd")]
    others = [t for t in report["threads"] if t["victim"] and t not in idle]
    own_share = sum(t["waited_ms"] for t in others) / report["processes"][0]["duration_ms"]
    assert len(idle) == 8
    assert report["wait_percent"] >= 100 * own_share / len(others) - 0.01 > 0


@pytest.mark.thorough(after=2)
@pytest.mark.parametrize(
    ("name", "device", "waits_on_the_cpu"),
    [
        ("none", "cpu", True),
        ("none", "gpu", False),
        ("gloo", "gpu", True),
        ("xccl", "cpu", False),
        ("cpu:gloo,cuda:nccl", "gpu", False),
    ],
)
def test_only_gloo_is_taken_for_gloo(box, name, device, waits_on_the_cpu):
    box.python(MOCKED, "backend", name, device)
    (process,) = (e for e in box.events("trace.rank0.json") if e["name"] == "gilmon_process")
    assert (process["args"]["facts"]["backend"] == "gloo") == waits_on_the_cpu
