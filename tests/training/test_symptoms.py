"""Symptoms from real training get their true answers."""

import json
import os

import pytest
from support import reports
from support.sandbox import PROGRAMS, ROOT, needs_own_profiler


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
@pytest.mark.thorough(after=2)
def test_stalls_in_real_libraries(box, case, cause, functions, least):
    box.python(PROGRAMS / "stalls.py", case)
    report = box.report("trace.json", "--victim", "victim")
    top = report["holders"][0]
    assert reports.share(report) >= least
    assert reports.is_culprit(top)
    assert top["cause"] == cause
    assert all(function in reports.native_names(top) for function in functions)
    assert "with_phil" not in reports.native_names(top)


@pytest.mark.parametrize("marks", ["step()", "optimizer"])
@pytest.mark.parametrize("profiler", ["auto", None])
@pytest.mark.thorough(after=1)
def test_some_steps_are_slow(box, marks, profiler):
    box.python(PROGRAMS / "symptoms/slow_steps.py", profiler, marks)
    report = box.report()
    assert [step["step"] for step in report["steps"]] == list(range(30))
    worst = sorted(report["steps"], key=lambda step: -step["gil_wait_ms"])[:3]
    assert {step["step"] for step in worst} == {7, 17, 27}
    assert all(reports.is_culprit(report["holders"][step["top_holder"]]) for step in worst)
    assert report["step_summary"]["p99_ms"] > 40 > report["step_summary"]["p50_ms"]
    assert [thread["name"] for thread in report["threads"] if thread["victim"]] == ["MainThread"]


def test_steps_keep_the_numbers_of_profiler_steps(box):
    box.python(PROGRAMS / "symptoms/profiler_steps.py")
    steps = box.report()["steps"]
    assert [step["step"] for step in steps] == [6, 7, 8]
    assert max(steps, key=lambda step: step["gil_wait_ms"])["step"] == 7


@pytest.mark.thorough
def test_the_programs_own_schedule_does_not_cut_the_steps_short(box):
    program = PROGRAMS / "symptoms/own_schedule.py"
    box.gilmon("run", program)
    assert [step["step"] for step in box.report()["steps"]] == list(range(20))
    box.gilmon("merge", "trace.json", "theirs.json", "-o", "both.json")
    assert [step["step"] for step in box.report("both.json")["steps"]] == [3, 4, 5]


@needs_own_profiler
def test_a_timed_op_is_slow_because_of_the_wait_that_follows_it(box):
    result = box.python(PROGRAMS / "symptoms/timed_op.py")
    report = box.report()
    ops = {op["name"]: op for op in report["ops"]}
    assert ops["aten::sin_"]["calls"] == 20
    assert ops["aten::sin_"]["gil_wait_ms"] > 150
    assert ops["copy"]["work_ms"] + ops["copy"]["gil_wait_ms"] == pytest.approx(
        result.json, rel=0.2
    )
    assert report["wait_sites"][0]["after_op"] == "aten::sin_"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.thorough(after=1)
def test_workers_that_share_one_core(box, method):
    box.python(PROGRAMS / "symptoms/shared_core.py", method)
    report = box.report()
    assert report["verdict"] == "not_contended"
    assert sorted(p["name"] for p in report["processes"][1:]) == [
        "DataLoader worker 0",
        "DataLoader worker 1",
    ]
    assert "2 workers may run only on CPU" in reports.message(report, "shared_core")
    assert "getting batches" in report["headline"]


@pytest.mark.thorough
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_undoing_the_affinity_as_advised_frees_the_workers(box):
    program = PROGRAMS / "symptoms/undone_affinity.py"

    box.python(program, "pass")
    box.python(program, reports.message(box.report(), "shared_core").split("`")[-2])
    report = box.report()
    assert "shared_core" not in reports.kinds(report)
    assert [len(worker["cpus"]) > 1 for worker in report["processes"][1:]] == [True, True]


@pytest.mark.thorough
def test_more_workers_than_cores_and_then_fewer(box):
    program = PROGRAMS / "symptoms/many_workers.py"

    def queued_with(workers):
        box.python(program, workers)
        report = box.report()
        pids = {worker["pid"] for worker in report["processes"][1:]}
        return report, sum(t["run_queue_ms"] for t in report["threads"] if t["tid"] in pids)

    report, queued = queued_with(6)
    assert "More workers will not help" in reports.message(report, "cpu_starved")
    assert queued_with(1)[1] < queued


def test_persistent_workers_from_before_the_trace(box):
    box.python(PROGRAMS / "symptoms/persistent_workers.py")
    assert "2 child processes" in reports.message(box.report(), "unrecorded_workers")


@pytest.mark.parametrize(
    ("example", "thread", "words"),
    [
        ("train", "logger", "json.dumps"),
        ("pin_memory", "_pin_memory_loop", "THPStorage_dealloc in torch > munmap"),
        ("checkpoint", "checkpoint", "torch.save"),
    ],
)
@pytest.mark.thorough(after=1)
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
