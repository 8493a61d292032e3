"""Symptoms from real training get their true answers."""

import json
import os

import pytest
from support import reports
from support.sandbox import PROGRAMS, ROOT


@pytest.mark.parametrize(
    ("case", "cause", "functions", "least"),
    [
        (
            "shared_tensor_free",
            "dealloc",
            ["THPStorage_dealloc", "MapAllocator::close", "munmap"],
            0.9,
        ),
        ("shared_descriptors", "blocked", ["THPStorage_newSharedFd", "dup"], 0.5),
        ("tensor_tolist", "native", ["THPVariable_tolist"], 0.9),
        ("sort_of_numpy_floats", "native", ["builtin_sorted"], 0.9),
        ("hdf5_write", "native", ["h5py.h5d.DatasetID.write"], 0.8),
        ("torch_save", "python", [], 0.9),
    ],
)
@pytest.mark.timing
def test_stalls_in_real_libraries(box, case, cause, functions, least):
    box.python(PROGRAMS / "stalls.py", case)
    report = box.report("trace.json", "--victim", "victim")
    top = report["holders"][0]
    assert reports.share(report) >= least
    assert reports.is_culprit(top)
    assert top["cause"] == cause
    assert all(function in reports.native_names(top) for function in functions)
    assert "with_phil" not in reports.native_names(top)


TRAINING = """
    import torch
    model = torch.nn.Linear(32, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    go, started = threading.Semaphore(0), threading.Semaphore(0)
    def hog():
        while go.acquire():
            started.release()
            holding.usleep(50_000)  # CULPRIT
    threading.Thread(target=hog, name="hog", daemon=True).start()
    def train(step):
        if step % 10 == 7:
            go.release()
            started.acquire()
        model(torch.ones(4, 32)).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("marks", ["step()", "optimizer"])
@pytest.mark.parametrize("profiler", ["auto", None])
@pytest.mark.timing
def test_some_steps_are_slow(box, marks, profiler):
    box.run(
        TRAINING
        + f"""
    with gilmon.trace(profiler={profiler!r}) as t:
        for step in range(30):
            train(step)
            {"t.step()" if marks == "step()" else ""}
    """
    )
    report = box.report()
    assert [step["step"] for step in report["steps"]] == list(range(30))
    worst = sorted(report["steps"], key=lambda step: -step["gil_wait_ms"])[:3]
    assert {step["step"] for step in worst} == {7, 17, 27}
    assert all(reports.is_culprit(report["holders"][step["top_holder"]]) for step in worst)
    assert report["step_summary"]["p99_ms"] > 40 > report["step_summary"]["p50_ms"]
    assert [thread["name"] for thread in report["threads"] if thread["victim"]] == ["MainThread"]


def test_steps_keep_the_numbers_of_profiler_steps(box):
    box.run(
        TRAINING
        + """
    theirs = torch.profiler.profile(schedule=torch.profiler.schedule(wait=5, warmup=1, active=3, repeat=1))
    with gilmon.trace(profiler=theirs):
        for step in range(10):
            train(step)
            theirs.step()
    """
    )
    steps = box.report()["steps"]
    assert [step["step"] for step in steps] == [6, 7, 8]
    assert max(steps, key=lambda step: step["gil_wait_ms"])["step"] == 7


def test_the_programs_own_schedule_does_not_cut_the_steps_short(box):
    program = box.write(
        TRAINING
        + """
    schedule = torch.profiler.schedule(wait=2, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule) as theirs:
        for step in range(20):
            train(step)
            theirs.step()
    theirs.export_chrome_trace("theirs.json")
    """
    )
    box.gilmon("run", program)
    assert [step["step"] for step in box.report()["steps"]] == list(range(20))
    box.gilmon("merge", "trace.json", "theirs.json", "-o", "both.json")
    assert [step["step"] for step in box.report("both.json")["steps"]] == [3, 4, 5]


@pytest.mark.timing
def test_a_timed_op_is_slow_because_of_the_wait_that_follows_it(box):
    result = box.run("""
        import torch
        big, timed = torch.ones(4_000_000), 0
        with gilmon.trace() as t, beside(lambda: holding.usleep(20_000), pause=0.0005):
            for _ in range(20):
                began = time.perf_counter()
                with torch.profiler.record_function("copy"):
                    big.sin_()
                timed += time.perf_counter() - began
                t.step()
        say(timed * 1e3)
    """)
    report = box.report()
    ops = {op["name"]: op for op in report["ops"]}
    assert ops["aten::sin_"]["calls"] == 20
    assert ops["aten::sin_"]["gil_wait_ms"] > 150
    assert ops["copy"]["work_ms"] + ops["copy"]["gil_wait_ms"] == pytest.approx(
        result.json, rel=0.2
    )
    assert report["wait_sites"][0]["after_op"] == "aten::sin_"


LOADER = """
    import torch
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 24
        def __getitem__(self, index):
            end = time.thread_time() + 0.03
            while time.thread_time() < end: pass
            return index
    def pin_to_one_core(worker):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_share_one_core(box, method):
    box.run(
        LOADER
        + f"""
    if __name__ == "__main__":
        with gilmon.trace() as t:
            for _ in torch.utils.data.DataLoader(Slow(), num_workers=2, worker_init_fn=pin_to_one_core, multiprocessing_context={method!r}):
                t.step()
    """
    )
    report = box.report()
    assert report["verdict"] == "not_contended"
    assert sorted(p["name"] for p in report["processes"][1:]) == [
        "DataLoader worker 0",
        "DataLoader worker 1",
    ]
    assert "2 workers may run only on CPU" in reports.message(report, "shared_core")
    assert "getting batches" in report["headline"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_undoing_the_affinity_as_advised_frees_the_workers(box):
    program = box.write(
        LOADER
        + """
    def start_worker(worker):
        pin_to_one_core(worker)
        exec(sys.argv[1])
    with gilmon.trace(profiler=None) as t:
        for _ in torch.utils.data.DataLoader(Slow(), num_workers=2, worker_init_fn=start_worker):
            t.step()
    """
    )

    box.python(program, "pass")
    box.python(program, reports.message(box.report(), "shared_core").split("`")[-2])
    report = box.report()
    assert "shared_core" not in reports.kinds(report)
    assert [len(worker["cpus"]) > 1 for worker in report["processes"][1:]] == [True, True]


def test_more_workers_than_cores_and_then_fewer(box):
    program = box.write(
        LOADER
        + """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with gilmon.trace(profiler=None) as t:
        for _ in torch.utils.data.DataLoader(Slow(), num_workers=int(sys.argv[1])):
            t.step()
    """
    )

    def queued_with(workers):
        box.python(program, workers)
        report = box.report()
        pids = {worker["pid"] for worker in report["processes"][1:]}
        return report, sum(t["run_queue_ms"] for t in report["threads"] if t["tid"] in pids)

    report, queued = queued_with(6)
    assert "workers spent" in reports.message(report, "cpu_starved")
    assert queued_with(1)[1] < queued


def test_persistent_workers_from_before_the_trace(box):
    box.run(
        LOADER
        + """
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, persistent_workers=True)
    list(loader)
    with gilmon.trace(profiler=None):
        list(loader)
    """
    )
    assert "2 child processes" in reports.message(box.report(), "unrecorded_workers")


@pytest.mark.parametrize(
    ("example", "thread", "words"),
    [
        ("train", "logger", "json.dumps"),
        ("pin_memory", "_pin_memory_loop", "THPStorage_dealloc > munmap"),
        ("checkpoint", "checkpoint", "torch.save"),
    ],
)
@pytest.mark.timing
def test_an_example_shows_its_problem_and_its_fix(box, example, thread, words):
    script = ROOT / "examples" / f"{example}.py"
    printed = box.python(script, "-o", "before.json").out
    box.python(script, "-o", "after.json", "--fixed")
    report = box.report("before.json")
    assert words in " ".join(printed.split())
    assert max(map(len, printed.splitlines())) <= 100
    assert thread in report["holders"][0]["thread"]
    change = json.loads(box.gilmon("diff", "before.json", "after.json", "--json").out)["holders"][0]
    assert thread in change["thread"]
    assert (
        change["after"] is None or change["after"]["max_hold_ms"] < change["before"]["max_hold_ms"]
    )
    assert change["change_ms"] < 0
