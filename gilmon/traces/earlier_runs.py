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
from gilmon.paths import as_earlier, earlier_runs, rank_in_name, without_rank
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
    """Returns whether the trace is marked to be kept, or was written before a restart.

    After a restart, even a rank that ended well is a part of the attempt that failed.
    """
    is_restart = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
    with ignoring(OSError):
        if is_restart and path.stat().st_mtime_ns < _IMPORTED_NS:
            return True
    return reason_to_keep(path) is not None


def recordings_for(path: Path) -> list[SpoolFolder]:
    # A rank may have begun to record before it knew its number.
    prefixes = f"{path.name}.spool-", f"{without_rank(path.name)}.spool-"
    return [f for f in SpoolFolder.all_in(path.parent, prefixes) if f.target.name == path.name]


def set_aside(path: Path, with_the_file: bool, own: SpoolFolder | None = None) -> Iterator[str]:
    """Renames the abandoned recordings for this path, the oldest first, and yields their notices.

    The file at the path is renamed too if `with_the_file` is set, or if it belongs to a run of
    which another rank has been set aside.
    """
    left: dict[Path | SpoolFolder, int] = {}
    with ignoring(OSError):
        status = path.stat()
        is_a_trace = path.is_file() and status.st_size > 0
        if is_a_trace and (with_the_file or _number_for(path, status.st_mtime_ns)[1]):
            left[path] = status.st_mtime_ns
    with ignoring(OSError):
        left |= {f: f.modified_ns for f in recordings_for(path) if f != own and f.is_abandoned()}
    for earlier in sorted(left, key=left.__getitem__):
        name = None
        with ignoring(OSError):
            name = _rename(earlier, path, left[earlier])
        if name is not None:
            job = shlex.quote(str(name.with_name(without_rank(name.name))))
            yield f"an earlier run to {path.name} is kept; see `gilmon report {job}`."


def _number_for(path: Path, written_ns: int) -> tuple[int, bool]:
    """Returns the number to give an earlier run, and whether other ranks have that number already.

    The ranks cannot ask one another. But a run is set aside after it has ended and before the next
    one writes, so this rank's part belongs with the first run that was renamed after the part was
    written.
    """
    runs = earlier_runs(path)
    for number in sorted(runs):
        name = as_earlier(path, number).name
        has_this_rank = any(other.name.partition(".spool-")[0] == name for other in runs[number])
        is_of_a_job = None not in (rank_in_name(path), rank_in_name(runs[number][0]))
        if is_of_a_job and not has_this_rank and runs[number][0].stat().st_ctime_ns >= written_ns:
            return number, True
    return max(runs, default=0) + 1, False


def _rename(earlier: Path | SpoolFolder, path: Path, written_ns: int) -> Path:
    if isinstance(earlier, SpoolFolder):
        name = as_earlier(path, _number_for(path, written_ns)[0])
        earlier.update(target=name.name)
        earlier.moved_to(name)
        return name
    file = earlier.resolve() if earlier.is_symlink() else earlier
    beside = file.with_name(path.name)
    # The name is taken first, since a rename would replace what another run has just put there.
    while True:
        name = as_earlier(beside, _number_for(beside, written_ns)[0])
        with ignoring(FileExistsError):
            name.touch(exist_ok=False)
            break
    try:
        return file.replace(name)
    except OSError:
        name.unlink()
        raise
