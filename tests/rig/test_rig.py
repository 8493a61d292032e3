"""The stand-in GPU, judged by the programs' own clocks.

A busy core can only make a program later, so the lower bounds are tight and the upper ones loose.
"""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs.py")
KERNEL_MS = 4


@pytest.mark.parametrize(
    ("mode", "launches"),
    [
        ("eager", {"__cudaLaunchKernel", "cublasLtMatmul", "cublasSgemm_v2"}),
        ("compiled", {"cuLaunchKernel"}),
        ("graphs", {"cudaGraphLaunch"}),
    ],
)
def test_a_step_takes_its_kernels_time_and_launching_them_does_not(box, mode, launches):
    loop = box.python(PROGRAMS, "loop", mode, 1000 * KERNEL_MS).json
    kernels_ms = KERNEL_MS * len(loop["kernels"])
    assert kernels_ms <= loop["step"] < 1.3 * kernels_ms
    assert loop["launching"] < kernels_ms / 3
    assert launches <= set(loop["calls"])
    assert any(name.startswith("triton_") for name in loop["kernels"]) == (mode == "compiled")


@pytest.mark.parametrize("late_ms", [0, 100])
def test_a_late_rank_delays_the_others_device_and_not_its_launches(box, late_ms):
    ranks = []
    for rank, sleep_ms in enumerate([0, late_ms]):
        box.env["RANK"] = str(rank)
        ranks.append(box.start(PROGRAMS, "loop", "ranks", 10, sleep_ms))
    punctual, _ = (box.finish(rank).json for rank in ranks)
    assert 0.9 * late_ms < punctual["step"] < late_ms + 50
    assert punctual["launching"] < 50
    assert "ncclDevKernel_AllReduce" in punctual["kernels"]


def test_a_collective_ends_while_the_other_ranks_host_is_stalled(box):
    ranks = []
    for rank in "01":
        box.env["RANK"] = rank
        ranks.append(box.start(PROGRAMS, "stalled_host"))
    waited_ms, _ = (box.finish(rank).json for rank in ranks)
    assert 200 <= waited_ms < 1000


def test_which_calls_wait_for_the_device(box):
    results = box.python(PROGRAMS, "waits", 200).json
    prompt = {name for name, (ms, _) in results.items() if ms < 200}
    assert prompt == {"launch", "record", "to_pinned"}


def test_a_launch_waits_only_when_the_queue_is_full(box):
    assert box.python(PROGRAMS, "full_queue").json == 1024


def test_events_time_the_device_which_takes_no_core(box):
    early, later, between_ms, cpu_ms = box.python(PROGRAMS, "timed_events").json
    assert (early, later) == (False, True)
    assert between_ms == pytest.approx(50)
    assert cpu_ms < 20


def test_backward_runs_on_the_devices_thread(box):
    assert box.python(PROGRAMS, "backward_thread").json == "pt_autograd_0"


def test_a_loaders_batches_are_pinned_and_survive_the_round_trip(box):
    batches = box.python(PROGRAMS, "pinned_loader").json
    assert batches == [[True, [0, 1, 2, 3]], [True, [4, 5, 6, 7]]]


def test_waiting_for_the_device_breaks_a_capture(box):
    assert "not permitted during a capture" in box.python(PROGRAMS, "broken_capture").json


def test_kineto_gets_kernels_and_calls_from_cupti(box):
    profiled = box.python(PROGRAMS, "profiled", "CPU", "CUDA").json
    assert profiled["before"] == {}
    assert profiled["after"]["cuptiSubscribe"] == 1
    assert {"kernel", "cuda_runtime", "gpu_memcpy"} <= set(profiled["categories"])
    assert profiled["kernel_us"] == pytest.approx([1000] * len(profiled["kernel_us"]), rel=0.05)


def test_a_first_profile_of_the_cpu_alone_leaves_cupti_detached(box):
    assert set(box.python(PROGRAMS, "profiled", "CPU").json["after"]) == {"cuptiGetVersion"}
