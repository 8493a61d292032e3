"""Attaching to real training: ranks, workers that come and go, steps and chains."""

import os
import re
import socket
import sys
import time
from pathlib import Path

import pytest
from support import reports
from support.attaching import eventually, look, needs_ptrace, target
from support.sandbox import PROGRAMS, ROOT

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
        (box / "stick").touch()
        eventually((box / "stuck").exists)
        time.sleep(1)  # For rank 0 to reach the collective.
        stuck = look(box, launcher.pid)["headline"]
        places = dict(re.findall(r"of rank (\d)[^,]*? at (job.py:\d+)", stuck))
        assert len({*places.values()}) == 2, stuck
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
@pytest.mark.thorough
def test_a_whole_host_from_outside(box, start):
    assert record(box, start(box, JOB))["sampled"]


@pytest.mark.thorough
def test_a_whole_host_exactly(box):
    report = record(box, torchrun(box, "-m", "gilmon", "run", "--armed", JOB))
    assert not report["sampled"]
    assert min(step["step"] for step in report["steps"]) >= 11
    late = [late["rank"] for late in report["stragglers"] if late["cause"] == "gil"]
    assert late.count(1) >= max(3, 0.9 * len(late))


@pytest.mark.thorough
def test_the_guides_way_to_cover_a_cluster(box):
    """Two torchruns stand for two hosts, and each has its own pgrep and hostname."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = (Path(sys.executable).with_name("torchrun"), *options)
    hosts = [
        box.start(f"--node-rank={node}", "-m", "gilmon", "run", "--armed", JOB, command=command)
        for node in (0, 1)
    ]
    guide = (ROOT / "docs/ranks.md").read_text().partition("## A running cluster")[2]
    look = re.search(r"\$ (look=.*)", guide)[1].replace("--seconds 30", "--seconds 4")
    loop = re.search("`(for host.*?)`", guide)[1].replace("node1 node2", "$HOSTS")
    ssh = """ssh() (here=$1; hostname() { echo $here; }
        pgrep() { command pgrep -s $here "$@"; }; eval "$2")"""
    box.env |= {"HOME": str(box.folder), "USER": str(os.getuid())}
    box.env["HOSTS"] = " ".join(str(host.pid) for host in hosts)
    try:
        box.wait_for("ready")
        box.shell("\n".join((ssh, look, loop)))
    finally:
        for host in hosts:
            host.terminate()
    report = box.report("look")
    assert {p["rank"] for p in report["processes"]} == {0, 1}
    assert not {"mixed_runs", "rank_stopped", "incomplete"} & {*reports.kinds(report)}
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
