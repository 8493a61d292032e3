"""Has another process write a trace.

In the program, that work would hold the GIL, need memory, load numpy, and import from a path that
the program controls.
"""

import json
import os
import posix  # Not os's functions, which gevent and eventlet replace with some for one thread only.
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
# The environment is taken at import too: what the program sets later is for its own children.
_ENVIRONMENT = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": "", "PYTHONINSPECT": ""}
# Without these, glibc hands the arrays of every batch back to the kernel and faults them in again.
_ENVIRONMENT |= {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def write(job: str, **arguments: object) -> Any:
    """Runs one of the jobs in gilmon/writing.py, and returns its result."""
    words = command(job, **arguments)
    try:
        reader, writer = posix.pipe()
    except OSError as error:
        pass_on_interruption(error)
        raise GilmonError(f"cannot start the writer process: {reason_of(error)}.") from error
    try:
        reply = _ask(words, reader, writer)
    finally:
        posix.close(writer)
        posix.close(reader)
    if "error" in reply:
        raise GilmonError(reply["error"])
    return reply["result"]


def finish(job: str, folder: SpoolFolder, **arguments: object) -> Any:
    """Runs a job that ends a recording, and raises no error of its own. If no trace comes of it,
    the user is told where the recording is."""
    try:
        return write(job, folder=folder.path, **arguments)
    except Exception as error:
        pass_on_interruption(error)
        notify(
            f"{folder.target.name} was not written ({reason_of(error)}). The recording is in "
            f"{folder.path}; `gilmon report` and `gilmon merge` read that folder."
        )
        return {"kept": str(folder.path)}


def command(job: str, **arguments: object) -> "native.Command":
    request = json.dumps([job, arguments], default=os.fspath)
    # Without site, a debugger or coverage tool that hooks every Python process stays out of it.
    words = [_interpreter(), "-S", "-c", _PROGRAM, request, *_search_path()]
    variables = [f"{name}={value}" for name, value in _ENVIRONMENT.items()]
    return list(map(os.fsencode, words)), list(map(os.fsencode, variables))


def _interpreter() -> str:
    """Returns Python's path. Where it is embedded, sys.executable may be the embedding server."""
    if "python" in os.path.basename(sys.executable or ""):
        return sys.executable
    return f"{sys.base_exec_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"


def _search_path() -> list[str]:
    """Returns the entries that follow the standard library on the writer's path: this very gilmon
    first, and the program's own folder last."""
    entries = [*_PATH_AT_IMPORT[1:], *sys.path[1:], *_PATH_AT_IMPORT[:1]]
    return list(dict.fromkeys(map(str, [Path(PACKAGE).parent, *entries])))


def _ask(words: "native.Command", reader: int, writer: int) -> dict[str, Any]:
    """Starts the writer and returns its last reply.

    An exception from a signal handler is held back until the file is written, as one in the traced
    block is. A second exception leaves the writer to finish alone.
    """
    output = bytearray()
    child = native.HiddenChild()
    posix.set_blocking(reader, False)
    try:
        if error := child.start(words, writer):
            raise GilmonError(f"cannot start {os.fsdecode(words[0][0])}: {os.strerror(error)}.")
        _collect(child, reader, output)
    except BaseException:
        _collect(child, reader, output)
        raise
    finally:
        lines = output.split(b"\n")[:-1]
        replies = [json.loads(line) for line in lines if line.startswith(b'{"')]
        for message in (reply["notice"] for reply in replies if "notice" in reply):
            notify(message)
    last = replies[-1] if replies else {}
    return last if last.keys() & {"result", "error"} else {"error": "its writer process died."}


def _collect(child: "native.HiddenChild", reader: int, output: bytearray) -> None:
    """Reads the writer's output until it exits. The end of the pipe would not do as a sign, because
    a child that the program forks meanwhile would keep the pipe open."""
    running = True
    while running:
        native.sleep(_POLL_SECONDS)
        running = child.is_running()
        with ignoring(BlockingIOError):
            while data := posix.read(reader, 1 << 16):
                output += data
