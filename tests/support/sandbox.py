"""Runs programs and commands in subprocesses, with a timeout, in a folder of their own."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import gilmon
from support.priority import SamplerPriority

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
# The interpreter under test, where that cannot be the one that runs pytest.
PYTHON = os.environ.get("GILMON_TEST_PYTHON", sys.executable)
# Under emulation everything takes longer.
TIMEOUT = 120 * float(os.environ.get("GILMON_TEST_SLOWDOWN", "1"))
needs_own_profiler = pytest.mark.skipif(
    any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))),
    reason="beside a GPU, gilmon starts no torch.profiler of its own",
)

_REPORT_OPTIONS = argparse.ArgumentParser()
_REPORT_OPTIONS.add_argument("paths", nargs="*")
_REPORT_OPTIONS.add_argument("--victim")
_REPORT_OPTIONS.add_argument("--workers", action="store_true")


class ProgramError(Exception):
    """A crash or a hang. Not an AssertionError, so that it is never tried again."""


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        """What the program printed last."""
        return json.loads(self.out.splitlines()[-1])

    @property
    def notices(self):
        return [line for line in self.err.splitlines() if line.startswith("gilmon: ")]


class Sandbox:
    def __init__(self, folder, favours_the_sampler=True):
        self.folder = folder
        self.env = {"PYTHONPATH": str(PROGRAMS), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self._started = []
        self._favours_the_sampler = favours_the_sampler
        self._priority = None

    def __truediv__(self, name):
        return self.folder / name

    def start(self, *arguments, command=(PYTHON,)):
        if self._favours_the_sampler:
            self._priority = self._priority or SamplerPriority()
        process = subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._started.append(process)
        if self._priority:
            self._priority.sessions.add(process.pid)
        return process

    def finish(self, process, status=0, timeout=TIMEOUT):
        out, err = process.communicate(timeout=timeout)
        if status is not None and process.returncode != status:
            command = shlex.join(map(str, process.args))
            raise ProgramError(f"{command} ended with {process.returncode}\n{out}\n{err}")
        return Result(process.returncode, out, err)

    def python(self, *arguments, status=0, timeout=TIMEOUT):
        return self.finish(self.start(*arguments), status, timeout)

    def shell(self, line, status=0, timeout=TIMEOUT):
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return self.finish(self.start(line, command=("bash", "-ec")), status, timeout)

    def write(self, source, name="program.py"):
        """For a line or two. A longer program is a file in tests/programs."""
        path = self.folder / name
        path.write_text(source, "utf-8")
        return path

    def run(self, source, *arguments, status=0, timeout=TIMEOUT):
        return self.python(self.write(source), *arguments, status=status, timeout=timeout)

    def gilmon(self, *arguments, status=0, timeout=TIMEOUT):
        return self.python("-m", "gilmon", *arguments, status=status, timeout=timeout)

    def report(self, *arguments):
        """What `gilmon report --json` prints, without the start of another process."""
        options = _REPORT_OPTIONS.parse_args(map(str, arguments))
        paths = (self / path for path in options.paths or ["trace.json"])
        report = gilmon.load(*paths, victim=options.victim, workers=options.workers)
        return json.loads(json.dumps(report.to_dict()))

    def refusal(self, *arguments):
        """The one sentence with which a command turns its input down."""
        result = self.gilmon(*arguments, status=2)
        assert result.out == ""
        assert len(result.err.splitlines()) == len(result.notices) == 1, result.err
        return result.notices[0]

    def events(self, name="trace.json"):
        return json.loads((self / name).read_bytes())["traceEvents"]

    def files(self):
        return sorted(
            p.name for p in self.folder.iterdir() if not p.name.endswith((".py", "__pycache__"))
        )

    def wait_for(self, *names):
        deadline = time.monotonic() + TIMEOUT
        while not all((self / name).exists() for name in names):
            if time.monotonic() > deadline:
                raise ProgramError(f"there is still no {names}")
            if self._started[-1].poll() is not None:
                raise ProgramError(f"it ended without {names}: {self._started[-1].communicate()}")
            time.sleep(0.02)

    def kill_all(self):
        if self._priority:
            self._priority.stop()
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
