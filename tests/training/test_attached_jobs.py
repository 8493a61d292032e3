"""Attaching to real training: ranks, workers that come and go, steps and chains."""

import socket

import pytest
from support import reports
from support.attaching import look, needs_ptrace, target
from support.sandbox import PROGRAMS

JOB = PROGRAMS / "attach/job.py"


def torchrun(box, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return box.start(*launcher, f"--master-port={port}", *arguments)


def record(box, launcher):
    box.wait_for("ready")
    try:
        box.gilmon("attach", launcher.pid, "--seconds", 5)
        assert {p["rank"] for p in look(box, launcher.pid)["processes"]} == {0, 1}
    finally:
        launcher.terminate()  # torchrun gives each rank a session of its own.
    report = box.report()
    for rank in (0, 1):
        first, *workers = (p["name"] for p in report["processes"] if p["rank"] == rank)
        assert not first.startswith("DataLoader")
        assert workers.count("DataLoader worker 0") >= 2
    assert {p["rank"] for p in report["processes"]} == {0, 1}
    top = report["holders"][0]
    assert (top["rank"], top["thread"], reports.is_culprit(top)) == (1, "hog", True)
    assert not {"mixed_runs", "rank_stopped", "hang"} & {*reports.kinds(report)}
    return report


@needs_ptrace
@pytest.mark.parametrize("start", [torchrun, lambda box, job: box.start(job)], ids=["run", "spawn"])
def test_a_whole_host_from_outside(box, start):
    assert record(box, start(box, JOB))["sampled"]


def test_a_whole_host_exactly(box):
    report = record(box, torchrun(box, "-m", "gilmon", "run", "--armed", JOB))
    assert not report["sampled"]
    assert min(step["step"] for step in report["steps"]) >= 11
    late = [late["rank"] for late in report["stragglers"] if late["cause"] == "gil"]
    assert late.count(1) >= max(3, 0.9 * len(late))


def test_an_armed_process_gives_steps_and_wait_chains(box):
    box.gilmon("attach", target(box, "chain", "arm").pid, "--seconds", 2)
    report = box.report()
    top = report["holders"][0]
    assert (reports.is_culprit(top), top["via"]) == (True, ["prefetch"])
    numbers = [step["step"] for step in report["steps"]]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert numbers[0] >= 100
