"""Each refusal is one sentence, with the way out."""

import shlex
import sys
from pathlib import Path

import pytest
from support import reports
from support.attaching import TARGET, needs_ptrace, needs_root, target
from support.sandbox import ROOT

OTHERS = [
    python
    for name in ("3.14", "3.11-debian")
    if (python := ROOT / ".envs" / name / "bin/python").exists()
    and python.resolve() != Path(sys.executable).resolve()
]


@pytest.mark.parametrize("command", ["attach", "top"])
def test_no_such_process(box, command):
    gone = box.start(command=("true",))
    gone.wait()
    assert f"there is no process {gone.pid}" in box.refusal(command, gone.pid)
    assert box.files() == []


def test_not_python(box):
    pid = box.start("sleep 1000 | cat", command=("sh", "-c")).pid
    assert f"process {pid} (sh) is not CPython" in box.refusal("attach", pid)


def test_an_output_that_cannot_be_written_is_refused_before_the_recording(box):
    pid = target(box, "steady", "arm").pid
    assert "must end in .json" in box.refusal("attach", pid, "-o", "trace.txt")


def test_a_refusal_leaves_an_earlier_trace(box):
    (box / "trace.json").write_text("mine")
    box.refusal("attach", 2**22 + 1)
    assert (box.files(), (box / "trace.json").read_text()) == (["trace.json"], "mine")


@pytest.mark.thorough(after=1)
@needs_ptrace
@pytest.mark.parametrize("python", OTHERS, ids=lambda python: python.parents[1].name)
def test_another_python_gets_the_command_that_works(box, python):
    pid = box.start(TARGET, "steady", command=(python,)).pid
    box.wait_for("ready")
    command = box.refusal("attach", pid, "--seconds", 1).split("`")[1]
    assert shlex.split(command) == [
        str(python),
        "-m",
        "gilmon",
        "attach",
        str(pid),
        "--seconds",
        "1",
    ]
    box.shell(command)
    assert reports.share(box.report()) >= 0.9


@pytest.mark.parametrize("python", OTHERS[-1:], ids=lambda python: python.parents[1].name)
def test_an_armed_process_may_run_any_python(box, python):
    pid = box.start(TARGET, "steady", "arm", command=(python,)).pid
    box.wait_for("ready")
    box.gilmon("attach", pid, "--seconds", 1)
    assert reports.share(box.report()) >= 0.9


@needs_root
def test_another_users_process(box):
    pid = target(box, "steady").pid
    ask = (
        "import locale, os, sys, gilmon.cli, gilmon.cli.top_views, gilmon._native;"
        "os.setuid(65534);"  # After the imports, which only root may be able to read.
        f"sys.exit(gilmon.cli.main(['top', '{pid}']))"
    )
    (sentence,) = box.python("-c", ask, status=2).err.splitlines()
    assert f"process {pid} belongs to the user root; run gilmon as that user" in sentence
