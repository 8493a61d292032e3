"""Attaches to a staged process in both ways, for `gilmon doctor`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gilmon.attach.following import Follower
from gilmon.attach.reading import read_job
from gilmon.attach.watching import job_of
from gilmon.errors import GilmonError, reason_of
from gilmon.record.checkup import Check
from gilmon.record.extension import PACKAGE

_SECONDS = 0.4
_PROGRAM = """
import ctypes, os, select, sys
if os.fork():  # Yama lets us read our own descendants, which a user's job is not.
    os._exit(0)
import threading, time
if sys.argv[1:]:
    sys.path.append(sys.argv[1])
    import gilmon
    gilmon.arm()
def staged():
    while True:
        ctypes.PyDLL(None).usleep(30_000)
        time.sleep(0.003)
threading.Thread(target=staged, daemon=True).start()
print(os.getpid(), flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]:
    sys._current_frames()  # With no GIL, this stops the world, and so waits for the staged call.
os._exit(0)
"""


def check_attaching() -> list[Check]:
    return [_check("attach, from outside", False), _check("attach, armed", True)]


@contextlib.contextmanager
def _staged_process(is_armed: bool) -> Iterator[int]:
    """Starts the staged process and yields its pid. The process ends when its input is closed."""
    command = [sys.executable, "-I", "-c", _PROGRAM]
    if is_armed:
        command.append(os.path.dirname(PACKAGE))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        if not (line := child.stdout.readline().strip()).isdigit():
            raise GilmonError("the staged process did not start.")
        yield int(line)


def _check(subject: str, is_armed: bool) -> Check:
    try:
        with _staged_process(is_armed) as pid, tempfile.TemporaryDirectory() as folder:
            with Follower(pid, Path(folder), ["doctor"]) as follower:
                time.sleep(_SECONDS)
            job = job_of(read_job(follower))
    except (GilmonError, OSError) as error:
        return Check(subject, False, reason_of(error))
    if job.is_sampled == is_armed:
        return Check(subject, False, "the process did not answer on its socket")
    caused_ns = sum(
        culprit.cost_ns
        for culprit in job.culprits
        if any(frame.function == "staged" for frame in culprit.site.stack)
    )
    detail = f"blamed {caused_ns / 1e6:.0f} ms of waiting on the staged line"
    return Check(subject, caused_ns > 0, detail)
