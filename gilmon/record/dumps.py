"""Turns the last seconds of a monitor's spool into a trace."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from gilmon.errors import GilmonError
from gilmon.formats.paths import writing
from gilmon.formats.spool_folder import SpoolFolder

_TIMEOUT_SECONDS = 300


def dump(source: SpoolFolder, path: Path, since_ns: int) -> None:
    """The work is done by another process: here it would hold the very GIL that is being
    watched."""
    snapshot = SpoolFolder.create(source.path / "snapshot")
    try:
        with writing(path):
            _copy_spool(source.main, snapshot.main)
            snapshot.update(since=since_ns)
            done = subprocess.run(
                [sys.executable, "-m", "gilmon", "merge", str(snapshot.path), "-o", str(path)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd=snapshot.path,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
    except subprocess.TimeoutExpired as error:
        raise GilmonError(f"cannot write {path}: it took over {_TIMEOUT_SECONDS} s.") from error
    finally:
        snapshot.remove()
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise GilmonError(said.removeprefix("gilmon: ") or f"cannot write {path}.")


def _copy_spool(source: Path, target: Path) -> None:
    """The writer may be rotating the two files meanwhile."""
    with contextlib.ExitStack() as stack:
        files = []
        for name in (str(source), f"{source}.old"):
            with contextlib.suppress(FileNotFoundError):
                files.append(stack.enter_context(open(name, "rb")))
        if len(files) == 2 and os.path.sameopenfile(files[0].fileno(), files[1].fileno()):
            files.pop()
        for file, name in zip(files, (str(target), f"{target}.old"), strict=False):
            with open(name, "wb") as copy:
                shutil.copyfileobj(file, copy)
