"""Writes a followed job's trace. No other run's trace is replaced, and if the writing fails, the
recording is kept."""

import contextlib
import os
import tempfile
from pathlib import Path

from gilmon.attach.following import Follower
from gilmon.attach.reading import NothingRecordedError, described_spools, read_job
from gilmon.blame.recording import Window
from gilmon.errors import GilmonError, reason_of
from gilmon.merging import write_recording
from gilmon.messages import notify
from gilmon.model import Rank
from gilmon.paths import Rivalry, prepare_output, tagged
from gilmon.spool.folder import SpoolFolder
from gilmon.traces.contents import Contents
from gilmon.traces.earlier_runs import reason_to_keep, recordings_for, set_aside


def save(
    follower: Follower, target: Path, began_ns: int, window: Window | None = None
) -> tuple[list[Rank], Path]:
    """Returns the job and its trace's path. A `window` is given if the recording is going on."""
    try:
        job = read_job(follower, window)
        prepare_output(target)  # The job may have deleted the folder.
        is_taken = _is_anothers(target, follower, began_ns)
        for notice in () if is_taken else set_aside(target, with_the_file=True):
            notify(notice)
        elsewhere = tagged(target, f"attached{follower.root.pid}")
        # Any file that is still at the path by then is another run's.
        rivalry = Rivalry(0, elsewhere, is_taken)
        return job, write_recording(Contents(job, []), target, rivalry, "attached")[1]
    except NothingRecordedError:
        raise
    except Exception as error:
        kept = _keep(follower, target)
        raise GilmonError(
            f"{reason_of(error)}. The recording is in {kept.path}; `gilmon report` and "
            "`gilmon merge` read that folder."
        ) from error


def _is_anothers(target: Path, follower: Follower, began_ns: int) -> bool:
    """Returns whether the job or another `gilmon attach` has written this path, or a running
    program is going to."""
    if any(not folder.is_abandoned() for folder in recordings_for(target)):
        return True
    was_attached = reason_to_keep(target) == "attached"
    since_ns = began_ns if was_attached else follower.root.started_ns
    return target.is_file() and target.stat().st_size > 0 and target.stat().st_mtime_ns > since_ns


def _keep(follower: Follower, target: Path) -> SpoolFolder:
    """Keeps the recording in a folder beside the target, and returns that folder. It stays among
    the temporary files if there is no room for it there."""
    folder = SpoolFolder(Path(tempfile.mkdtemp(prefix=f"{target.name}.spool-")))
    descriptions: dict[str, object] = {}
    for number, (spool, description) in enumerate(described_spools(follower).items()):
        path = folder.child(number, is_plain_fork=False) if descriptions else folder.main
        with contextlib.suppress(OSError):
            os.link(spool, path)
            descriptions[path.name] = description
    with contextlib.suppress(OSError):
        folder.update(visited=descriptions)
    return folder.kept_for(target)
