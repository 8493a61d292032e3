"""Has another process write a trace.

In the program, that work would hold the GIL, need memory, load numpy, and import from a path that
the program controls.
"""

import functools
import itertools
import json
import os
import posix  # Not os's functions, which gevent and eventlet replace with some for one thread only.
import signal
import sys
from pathlib import Path
from typing import Any

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, reason_of
from gilmon.messages import notify
from gilmon.record.extension import PACKAGE, native
from gilmon.spool.folder import SpoolFolder

_POLL_SECONDS = 0.01
_PROGRAM = """
import sys
sys.path = [*filter(None, sys.path), *sys.argv[2:]]
try:
    from gilmon.writing import main
except ImportError as error:  # On Python 3.13t, for which msgspec cannot be installed.
    import json
    sys.exit(print(json.dumps({"error": str(error)})))
main(sys.argv[1])
"""
_PATH_AT_IMPORT = list(sys.path)
# As it was then, too: what the program sets later is for its own children.
_ENVIRONMENT = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": "", "PYTHONINSPECT": ""}
# Or glibc hands back, and faults in again, the arrays of every batch.
_ENVIRONMENT |= {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def write(job: str, **arguments: object) -> Any:
    """Runs one of the jobs in gilmon/writing.py, and returns its result."""
    reader, writer = posix.pipe()
    try:
        reply = _ask(json.dumps([job, arguments], default=os.fspath), reader, writer)
    finally:
        posix.close(writer)
        posix.close(reader)
    if "error" in reply:
        raise GilmonError(reply["error"])
    return reply["result"]


def finish(folder: SpoolFolder, path: Path, ended_ns: int, is_whole: bool, is_exiting: bool) -> Any:
    """Raises nothing of its own. If there is no trace, the user is told where the recording is."""
    try:
        return write(
            "finish",
            folder=folder.path,
            path=path,
            ended_ns=ended_ns,
            is_whole=is_whole,
            is_exiting=is_exiting,
        )
    except Exception as error:
        pass_on_interruption(error)
        notify(
            f"{path.name} was not written ({reason_of(error)}). The recording is in "
            f"{folder.path}; `gilmon report` and `gilmon merge` read that folder."
        )
        return {"kept": str(folder.path)}


def _interpreter() -> str:
    """Where Python is embedded, sys.executable may be the server that embeds it."""
    if "python" in os.path.basename(sys.executable or ""):
        return sys.executable
    return f"{sys.base_exec_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"


def _search_path() -> list[str]:
    """What follows the standard library: this very gilmon, and the program's own folder last."""
    entries = [*_PATH_AT_IMPORT[1:], *sys.path[1:], *_PATH_AT_IMPORT[:1]]
    return list(dict.fromkeys(map(str, [Path(PACKAGE).parent, *entries])))


def _spawn(request: str, output: int, pids: list[int]) -> None:
    # Without site, a debugger or coverage tool that hooks every Python process stays out of it.
    command = [_interpreter(), "-S", "-c", _PROGRAM, request, *_search_path()]
    spawn = functools.partial(
        posix.posix_spawn,
        file_actions=[
            (os.POSIX_SPAWN_DUP2, output, 1),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        ],
        # A signal to the program's process group must not lose the trace.
        setpgroup=0,
        # In the background, drawing its progress bar could otherwise suspend it.
        setsigmask=[signal.SIGTTOU],
    )
    try:
        # No bytecode runs between the spawn and the append, so no signal handler can lose the pid.
        pids.extend(itertools.starmap(spawn, [(command[0], command, _ENVIRONMENT)]))
    except OSError as error:
        pass_on_interruption(error)
        raise GilmonError(f"cannot start {command[0]}: {reason_of(error)}.") from error


def _ask(request: str, reader: int, writer: int) -> dict[str, Any]:
    """An exception from a signal handler waits for the file, as one in the block does. A second
    one leaves the writer to finish alone."""
    output = bytearray()
    pids: list[int] = []
    posix.set_blocking(reader, False)
    try:
        _spawn(request, writer, pids)
        _collect(pids[0], reader, output)
    except BaseException:
        if pids:
            _collect(pids[0], reader, output)
        raise
    finally:
        lines = output.split(b"\n")[:-1]
        replies = [json.loads(line) for line in lines if line.startswith(b'{"')]
        for message in (reply["notice"] for reply in replies if "notice" in reply):
            notify(message)
    last = replies[-1] if replies else {}
    return last if last.keys() & {"result", "error"} else {"error": "its writer process died."}


def _collect(pid: int, reader: int, output: bytearray) -> None:
    """Not until the end of the pipe, which a child forked meanwhile would keep open."""
    running = True
    while running:
        native.sleep(_POLL_SECONDS)
        running = False
        with ignoring(ChildProcessError):  # The program reaps all children, or ignores them.
            running = posix.waitpid(pid, os.WNOHANG)[0] == 0
        with ignoring(BlockingIOError):
            while data := posix.read(reader, 1 << 16):
                output += data
