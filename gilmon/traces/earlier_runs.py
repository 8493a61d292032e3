"""Keeps what earlier runs to the same path have left, if it cannot be made again.

That is the recording of a killed run, the trace of one that failed, and a look into a running job.
Each gets a name such as trace.earlier1.json, and only the user deletes it.
"""

import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from gilmon.errors import GilmonError, ignoring
from gilmon.paths import as_earlier, last_earlier, without_rank
from gilmon.spool.folder import SpoolFolder
from gilmon.traces.byte_stream import read_blocks

# A trace that is to be kept has this key at its very beginning, where it is quick to find.
KEEP_KEY = "gilmonKeep"
Reason = Literal["failed", "attached"]
_KEEP = re.compile(rb'"%b": ?"(\w+)"' % KEEP_KEY.encode())
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_IMPORTED_NS = time.time_ns()


def reason_to_keep(path: Path) -> str | None:
    with ignoring(OSError, GilmonError):
        if path.is_file() and (found := _KEEP.search(next(read_blocks(path), b""), 0, 256)):
            return found[1].decode()
    return None


def is_worth_keeping(path: Path) -> bool:
    """After a restart even a rank that ended well is a part of the attempt that failed."""
    is_restart = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
    with ignoring(OSError):
        if is_restart and path.stat().st_mtime_ns < _IMPORTED_NS:
            return True
    return reason_to_keep(path) is not None


def recordings_for(path: Path) -> list[SpoolFolder]:
    # A rank may have begun to record before it knew its number.
    prefixes = f"{path.name}.spool-", f"{without_rank(path.name)}.spool-"
    return [f for f in SpoolFolder.all_in(path.parent, prefixes) if f.target.name == path.name]


def set_aside(path: Path, with_the_file: bool) -> Iterator[str]:
    """Renames the abandoned recordings for this path, the oldest first. Yields a notice for
    each."""
    left: dict[Path | SpoolFolder, int] = {}
    with ignoring(OSError):
        if with_the_file and path.is_file() and path.stat().st_size:
            left[path] = path.stat().st_mtime_ns
    with ignoring(OSError):
        left |= {f: f.modified_ns for f in recordings_for(path) if f.is_abandoned()}
    for earlier in sorted(left, key=left.__getitem__):
        name = None
        with ignoring(OSError):
            name = _rename(earlier, path)
        if name is not None:
            job = shlex.quote(str(name.with_name(without_rank(name.name))))
            yield f"an earlier run to {path.name} is kept; see `gilmon report {job}`."


def _rename(earlier: Path | SpoolFolder, path: Path) -> Path:
    if isinstance(earlier, SpoolFolder):
        name = as_earlier(path, last_earlier(path) + 1)
        earlier.update(target=name.name)
        earlier.moved_to(name)
        return name
    file = earlier.resolve() if earlier.is_symlink() else earlier
    # The name is taken first, since a rename would replace what another run has just put there.
    while True:
        name = as_earlier(file.with_name(path.name), last_earlier(file.with_name(path.name)) + 1)
        with ignoring(FileExistsError):
            name.touch(exist_ok=False)
            break
    try:
        return file.replace(name)
    except OSError:
        name.unlink()
        raise
