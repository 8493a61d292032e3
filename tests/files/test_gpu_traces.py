"""GPU idle time, NCCL and old clocks, on torch traces of our own making. Times are milliseconds."""

import itertools
import json

import numpy as np
import pytest
from support import made_up
from support.made_up import site

import gilmon
from gilmon.activities import Activity
from gilmon.merging import merge

TWO = {"MainThread": 100, "logger": 101}


def torch_trace(path, kernels, window, name="gemm", base=made_up.START):
    """Each kernel is launched by the main thread just before it runs."""
    origin, numbers = (made_up.START - base) // 1000, itertools.count(1000 * window[0] + 1)

    def event(category, name, pid, tid, start, end, **args):
        times = {"ts": origin + round(1000 * start), "dur": round(1000 * (end - start))}
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "pid": pid,
            "tid": tid,
            "args": args,
        } | times

    events = [event("Trace", "PyTorch Profiler (0)", "Spans", "PyTorch Profiler", *window)]
    for (start, end), number in zip(kernels, numbers, strict=False):
        events.append(
            event(
                "cuda_runtime",
                "cudaLaunchKernel",
                100,
                100,
                start - 0.01,
                start,
                correlation=number,
            )
        )
        events.append(event("kernel", name, 0, 7, start, end, correlation=number))
    header = {"baseTimeNanoseconds": base} if base else {}
    path.write_text(json.dumps(header | {"traceEvents": events}))
    return path


def stalled(stalls, duration=1000, **options):
    holds = [("logger", *stall, site(7)) for stall in stalls]
    holds += [("MainThread", end, end + 0.005, None) for _, end in stalls]
    waits = [("MainThread", *stall) for stall in stalls]
    return made_up.process(TWO, duration, holds, waits, **options)


def merged(folder, process, *torch_traces, name="merged.json"):
    merge([made_up.write(folder / "gil.json", process), *torch_traces], folder / name)
    return gilmon.load(folder / name).to_dict()


@pytest.mark.parametrize("name", ["merged.json", "merged.pftrace"])
@pytest.mark.parametrize("why", ["two windows", "muted"])
def test_time_that_the_profiler_did_not_see_is_not_idle_time(tmp_path, why, name):
    early, late = [(1, 10), (30, 40)], [(900, 910), (915, 920)]
    if why == "muted":
        traces = [torch_trace(tmp_path / "a.json", early + late, (0, 1000))]
    else:
        traces = [
            torch_trace(tmp_path / "a.json", early, (0, 50)),
            torch_trace(tmp_path / "b.json", late, (890, 1000)),
        ]
    muted = [("MainThread", 50, 890, Activity.MUTED)] * (why == "muted")
    process = stalled([(15, 25), (100, 800)], activities=muted)
    gpu = merged(tmp_path, process, *traces, name=name)["gpu"]
    assert [round(gpu[key]) for key in ("span_ms", "idle_ms", "idle_in_gil_wait_ms")] == [
        59,
        25,
        10,
    ]
    assert [round(row["idle_ms"]) for row in gpu["holders"]] == [10]


def test_nor_is_the_time_that_a_gpu_behind_spends_on_kernels_launched_unseen(tmp_path):
    trace = json.loads(torch_trace(tmp_path / "a.json", [(1, 2), (60, 70)], (0, 99)).read_text())
    next(event for event in trace["traceEvents"] if event["cat"] == "kernel")["ts"] += 30_000
    (tmp_path / "a.json").write_text(json.dumps(trace))
    process = stalled([(40, 50)], activities=[("MainThread", 5, 20, Activity.MUTED)])
    assert merged(tmp_path, process, tmp_path / "a.json")["gpu"]["idle_ms"] == 0


@pytest.mark.parametrize(
    ("kernel", "is_collective"),
    [
        ("ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)", True),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", True),
        ("ncclSymkDevKernel_AllReduce_AGxLL_R_sum_bf16", True),
        ("ampere_sgemm_128x64_nn", False),
    ],
)
def test_the_rank_with_the_shortest_collective_came_last(tmp_path, kernel, is_collective):
    for rank, arrival in enumerate((90, 20)):
        stall = (1, arrival - 10)
        process = stalled([stall], 101, steps=[101], rank=rank, world_size=2, recording=str(rank))
        trace = torch_trace(tmp_path / "torch.json", [(arrival, 100)], (0, 101), kernel)
        merged(tmp_path, process, trace, name=f"job/trace.rank{rank}.json")
    late = {"step": 0, "rank": 0, "late_ms": pytest.approx(70), "cause": "gil", "group": [0, 1]}
    assert gilmon.load(tmp_path / "job").to_dict()["stragglers"] == [late] * is_collective


def test_an_estimate_allows_for_a_gpu_that_was_busy_during_the_waits(tmp_path):
    kernels = [(1 + 40 * step, 31 + 40 * step) for step in range(10)]
    trace = torch_trace(tmp_path / "a.json", kernels, (0, 400))
    estimates = merged(tmp_path, made_up.stalled_loop(), trace)["estimates"]
    assert estimates["step_without_top_holder_at_best_ms"] == pytest.approx(30, abs=0.1)
    # Only 1 ms of each wait falls into a gap of the GPU's, and the first has no gap before it.
    assert estimates["step_without_top_holder_ms"] == pytest.approx(39.1, abs=0.1)


def test_idle_time_goes_to_the_holder_that_starves_the_trainers_prefetcher(tmp_path):
    """The prefetcher launches next, and Kineto knows it only by a truncated pthread id."""
    starts = range(0, 400, 40)
    holds = [("logger", t + 10, t + 39, site(7)) for t in starts]
    holds += [("prefetch", t + 39, t + 39.5, None) for t in starts]
    waits = [("prefetch", t + 10, t + 39) for t in starts]
    asking = site(3, "with lock:", "python")
    blocks = [("MainThread", t + 10, t + 39.5, asking, "prefetch") for t in starts]
    ends = [t + 40 for t in starts]
    process = made_up.process(TWO | {"prefetch": 102}, 400, holds, waits, steps=ends, blocks=blocks)
    trace = torch_trace(tmp_path / "a.json", [(t + 0.1, t + 10) for t in starts], (0, 400))
    trace.write_text(trace.read_text().replace('"tid": 100', '"tid": 1879045696'))
    gpu = merged(tmp_path, process, trace)["gpu"]
    assert gpu["idle_in_gil_wait_ms"] / gpu["idle_ms"] == pytest.approx(0.96, abs=0.01)
    assert round(gpu["holders"][0]["idle_ms"]) == 9 * 29


def test_kernels_show_that_a_stall_between_two_launches_was_free(tmp_path):
    """The first kernel of each step outlasts the stall, and the trainer then waits for both."""
    starts = range(0, 500, 50)
    marks = [("MainThread", t + 22, t + 49, Activity.DEVICE_BUSY) for t in starts]
    process = stalled(
        [(t + 1, t + 21) for t in starts],
        500,
        steps=[t + 50 for t in starts],
        activities=marks,
        uses_device=True,
    )
    alone = gilmon.load(made_up.write(tmp_path / "alone.json", process)).to_dict()
    assert (alone["lost_at_least_percent"], round(alone["lost_percent"])) == (0, 40)
    trace = torch_trace(tmp_path / "a.json", [(t + 0.5, t + 49) for t in starts], (0, 500))
    report = merged(tmp_path, process, trace)
    assert (report["verdict"], report["lost_percent"]) == ("not_contended", 0)
    assert "GPU had work queued" in report["headline"]


def test_threads_that_train_together_lose_each_moment_once(tmp_path):
    """The stepping thread loses 10 ms of 100, and then eight of autograd's the same 30 ms."""
    threads = TWO | {f"pt_autograd_{index}": 200 + index for index in range(8)}
    holds = [("logger", 0, 10, site(7)), ("logger", 40, 70, site(7))]
    waits = [("MainThread", 0, 10), *((name, 40, 70) for name in list(threads)[2:])]
    process = made_up.process(threads, 100, holds, waits, steps=[100])
    for thread in process.threads:
        thread.kernel_name = thread.name
    report = gilmon.load(made_up.write(tmp_path / "t.json", process)).to_dict()
    assert report["wait_percent"] == pytest.approx(40, abs=0.01)
    assert report["headline"].startswith("MainThread with the other training threads lost 40%")
    assert report["steps"][0]["gil_wait_ms"] == pytest.approx(40, abs=0.01)
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(60, abs=0.01)


def brief_stalls():
    """Most holds and waits are shorter than the microsecond in which torch 2.1 counts."""
    times = np.cumsum(np.random.default_rng(0).choice([0.0002, 0.0004, 0.003], 1600)).reshape(-1, 4)
    holds = [("logger", a, c, site(7)) for a, _, c, _ in times]
    holds += [("MainThread", c + 0.0001, d, None) for _, _, c, d in times]
    waits = [("MainThread", b, c + 0.0001) for _, b, c, _ in times]
    return made_up.process(TWO, 10, holds, waits)


@pytest.mark.parametrize("name", ["merged.json", "merged.pftrace"])
def test_beside_a_trace_that_counts_from_1970_no_nanosecond_is_lost(tmp_path, name):
    old = torch_trace(tmp_path / "torch.json", [], (0, 10), base=0)
    report = merged(tmp_path, brief_stalls(), old, name=name)
    assert report == gilmon.load(tmp_path / "gil.json").to_dict()


def test_such_a_file_opens_also_as_the_first_release_wrote_it(tmp_path):
    merged(tmp_path, brief_stalls(), torch_trace(tmp_path / "torch.json", [], (0, 10), base=0))
    trace = json.loads((tmp_path / "merged.json").read_text())
    assert sum(bool(event.pop("rest_ns", None)) for event in trace["traceEvents"]) > 1000
    (tmp_path / "floored.json").write_text(json.dumps(trace))
    merge([tmp_path / "floored.json"], tmp_path / "floored.pftrace")
    for name in ("floored.json", "floored.pftrace"):
        report = gilmon.load(tmp_path / name, victim="Main").to_dict()
        assert report["holders"][0]["stack"][0]["line"] == 7
