"""The errors that say why a process cannot be recorded, and what the user can do about it."""

import contextlib
import os
import pwd
import shlex
import shutil
import sys
from pathlib import Path

from gilmon.attach.processes import Running
from gilmon.errors import GilmonError

_ARM = "start it with `gilmon run --armed` or call `gilmon.arm()` in it"


class UnknownError(GilmonError):
    """The process does not seem to be running Python at all."""


class NotPythonError(UnknownError):
    def __init__(self, process: Running) -> None:
        super().__init__(
            f"process {process.pid} ({process.read('comm').strip()}) is not CPython and has no "
            "Python process under it; `pgrep -af python` lists those that are."
        )


def no_such_process(pid: int) -> GilmonError:
    return GilmonError(
        f"there is no process {pid} on this host; `pgrep -af python` lists the Python ones."
    )


def not_started(process: Running) -> GilmonError:
    return UnknownError(
        f"process {process.pid} has loaded Python but does not run it; try again once it does."
    )


def yama_scope() -> int:
    with contextlib.suppress(OSError):
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    return 0


def no_permission(process: Running, is_armed: bool) -> GilmonError:
    uid = [os.geteuid(), *process.status("Uid")[1:2]][-1]
    if uid != os.geteuid():
        way = "run gilmon as that user" + ("" if is_armed else f" and, if that fails too, {_ARM}")
        return GilmonError(f"process {process.pid} belongs to {_user(uid)}; {way}.")
    if is_armed:
        return GilmonError(
            f"process {process.pid} is armed but did not answer, and may not be read from outside; "
            "try again once it is not stopped and has fewer than eight visitors."
        )
    if scope := yama_scope():
        why = f"Yama's ptrace_scope is {scope}"
    else:
        why = "it is not dumpable, or a container or a security policy forbids it"
    return GilmonError(
        f"no permission to read process {process.pid} ({why}); {_ARM}, which needs no such right."
    )


def _user(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return f"the user {pwd.getpwuid(uid).pw_name}"
    return f"the user with id {uid}"


def other_build(process: Running, version: str, command: list[str]) -> GilmonError:
    """Returns the error for a process that runs another Python. `command` is our own command line,
    from the subcommand on."""
    ours = f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    if version in (ours, ""):
        what = f"another build of Python than this gilmon's {ours}"
    else:
        what = f"Python {version} and this gilmon runs on {ours}"
    python = _interpreter(process)
    if not python or not process.shares("mnt"):
        way = "run gilmon from that Python, in its container if it has one"
    elif process.link("exe").endswith(" (deleted)"):
        way = f"its Python has been replaced since it started, so next time {_ARM}"
    else:
        way = f"install gilmon there and run `{shlex.join([python, '-m', 'gilmon', *command])}`"
    return GilmonError(f"process {process.pid} runs {what}; {way}.")


def _interpreter(process: Running) -> str:
    """Returns the path of the process's Python, or "". It prefers the name by which the process was
    started, which unlike /proc/PID/exe keeps its virtualenv."""
    started_as = process.command[0]
    real = process.link("exe")
    if "/" in started_as:
        path = os.path.normpath(os.path.join(process.link("cwd"), started_as))
    else:
        path = shutil.which(started_as, path=process.environment.get("PATH")) or real
    path = path if os.path.realpath(path) == real else real
    return path if "python" in os.path.basename(path) else ""


def without_gil(process: Running) -> GilmonError:
    return GilmonError(
        f"process {process.pid} runs a free-threaded Python, which cannot be sampled from outside; "
        f"{_ARM}."
    )
