"""Starts a program, and attaches to it at the right moment."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from gilmon.attach.refusals import yama_scope
from support.sandbox import PROGRAMS, TIMEOUT, ProgramError

TARGET = PROGRAMS / "attach/target.py"

needs_ptrace = pytest.mark.skipif(
    yama_scope() > (2 if os.geteuid() == 0 else 0), reason="Yama forbids reading another process"
)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be someone else too")
BOTH_WAYS = [pytest.param((), marks=needs_ptrace, id="outside"), pytest.param(("arm",), id="armed")]


def works(*command):
    return (
        bool(shutil.which(command[0]))
        and subprocess.run(command, capture_output=True, check=False).returncode == 0
    )


def target(box, *arguments):
    process = box.start(TARGET, *arguments)
    box.wait_for("ready")
    return process


def attach(box, pid, *options):
    """Returns once the recording has begun."""
    process = box.start("-m", "gilmon", "attach", pid, *options)
    if not (line := process.stderr.readline()).startswith("gilmon: recording"):
        raise ProgramError(line + process.communicate()[1])
    return process


def record_to_the_end(box, *arguments):
    """The report, and what the program printed."""
    program = target(box, *arguments)
    recorder = attach(box, program.pid)
    (box / "go").touch()
    result = box.finish(program)
    box.finish(recorder)
    assert result.err == ""
    return box.report(), result


def look(box, pid):
    return json.loads(box.gilmon("top", pid, "--json").out)


def address_of(pid):
    (address,) = set(re.findall(rf"@(gilmon/{pid}/\w+)", Path("/proc/net/unix").read_text()))
    return f"\0{address}"


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT / 4
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise ProgramError("it never came about")
        time.sleep(0.05)
    return value
