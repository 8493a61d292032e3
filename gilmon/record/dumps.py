"""Turns the last seconds of a monitor's recording into traces, and keeps its folder small."""

import os
import shutil
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, reason_of
from gilmon.messages import notify
from gilmon.paths import writing
from gilmon.record import writer_process
from gilmon.record.extension import native
from gilmon.record.spooling import Spooling
from gilmon.spool.folder import SpoolFolder

_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60.0
_PINNED = "pinned.gil"


class _UnwrittenError(GilmonError):
    """There is no trace, but its recording has been kept."""

    def __init__(self, message: str, kept: SpoolFolder) -> None:
        super().__init__(message)
        self.kept = kept


class Dumps:
    def __init__(
        self, spooling: Spooling, keep_seconds: float, min_interval: float, max_dumps: int
    ) -> None:
        self._spooling = spooling
        self._folder = spooling.folder.path.parent
        self._keep_seconds = keep_seconds
        self._min_interval = min_interval
        self._max_dumps = max_dumps
        self._written: deque[Path | SpoolFolder] = deque()
        self._next_allowed = 0.0
        # These say when the stall that has yet to be dumped was seen, and how long to wait after a
        # failure.
        self._due_since: float | None = None
        self._retry_seconds = 0.0

    def look(self, saw_long_wait: bool) -> float | None:
        """Writes a dump if one is due. A dump that fails stays due, and then this returns the
        seconds after which to try again."""
        now = time.monotonic()
        if saw_long_wait and self._due_since is None and now >= self._next_allowed:
            self._due_since = now
            self._retry_seconds = 0
        if self._due_since is None:
            return None
        try:
            self._dump_a_stall(self._due_since)
        except Exception as error:
            if not self._retry_seconds:
                notify(f"{reason_of(error)}. The monitor will try that dump again.")
                self._pin()
            doubled = max(2 * self._retry_seconds, _FIRST_RETRY_SECONDS)
            self._retry_seconds = min(doubled, _LAST_RETRY_SECONDS)
            return self._retry_seconds
        self._due_since = None
        self._next_allowed = now + self._min_interval
        for part in _parts_of(self._spooling.folder.path / _PINNED):
            with ignoring(OSError):
                part.unlink()
        while len(self._written) > self._max_dumps:
            oldest = self._written.popleft()
            with ignoring(OSError):
                if isinstance(oldest, Path):
                    oldest.unlink()
                else:
                    oldest.remove()
        return None

    def keep_if_due(self) -> bool:
        """Keeps a stopped monitor's recording if a dump is still due, since it is then the only
        copy of that stall. Returns whether it was kept."""
        if self._due_since is None:
            return False
        folder = self._spooling.folder
        if (folder.path / _PINNED).exists():
            for link, part in zip(
                _parts_of(folder.path / _PINNED), _parts_of(folder.main), strict=True
            ):
                with ignoring(OSError):
                    if link.exists():
                        link.replace(part)
                    else:
                        part.unlink()
        notify(f"a stall could not be dumped; see `gilmon report {folder.kept().path}`.")
        return True

    def _pin(self) -> None:
        """Makes hard links to the spool, so that the stall does not roll out of it before the dump
        succeeds. Links need no disk space and no descriptor."""
        folder = self._spooling.folder
        for part, link in zip(
            _parts_of(folder.main), _parts_of(folder.path / _PINNED), strict=True
        ):
            with ignoring(OSError):
                os.link(part, link)

    def _dump_a_stall(self, seen_at: float) -> None:
        rank = self._spooling.rank.info
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 10**6 % 1000:03}"
        name = f"stall-{stamp}.{f'rank{rank.rank}' if rank else f'pid{os.getpid()}'}.json.gz"
        path = self._spooling.locate().destination(self._folder / name)
        try:
            self._written.append(self.write(path, seen_at))
        except _UnwrittenError as error:
            self._written.append(error.kept)
            notify(str(error))
            return
        has_no_gil = native.capabilities()["gil_disabled"]
        what = "was paused for long" if has_no_gil else "waited long for the GIL"
        notify(f"a thread {what}; see `gilmon report {path}`.")

    def write(self, path: Path, stall_seen_at: float | None = None) -> Path:
        native.flush()
        rolling = self._spooling.locate()
        if not self._spooling.has_caught_up:
            raise GilmonError(f"cannot write {path}: the disk is not taking the recording.")
        until = stall_seen_at or time.monotonic()
        source = rolling.main
        if stall_seen_at and (rolling.path / _PINNED).exists():
            source = rolling.path / _PINNED
        window = [int((until - self._keep_seconds) * 1e9), int(until * 1e9)]
        with writing(path):
            snapshot = SpoolFolder.create(rolling.path / "snapshot", wanted_ns=window)
            try:
                _copy_spool(source, snapshot.main)
                _convert(snapshot, path)
            finally:
                snapshot.remove()
        return path


def _convert(snapshot: SpoolFolder, path: Path) -> None:
    try:
        writer_process.write("convert", source=snapshot.path, path=path)
    except GilmonError as error:
        pass_on_interruption(error)
        kept = snapshot.kept_for(path)
        if kept.path.parent != path.parent:
            kept.remove()
            raise
        message = f"{error} Its recording is in {kept.path}; `gilmon report` reads that folder."
        raise _UnwrittenError(message, kept) from error


def _parts_of(spool: Path) -> tuple[Path, Path]:
    return spool, Path(f"{spool}.old")


def _copy_spool(source: Path, target: Path) -> None:
    """Copies both files of a rolling spool, which the writer may be rotating meanwhile."""
    with ExitStack() as stack:
        files = []
        for name in _parts_of(source):
            with ignoring(FileNotFoundError):
                files.append(stack.enter_context(open(name, "rb")))
        if len(files) == 2 and os.path.sameopenfile(files[0].fileno(), files[1].fileno()):
            files.pop()
        for file, name in zip(files, _parts_of(target), strict=False):
            with open(name, "wb") as copy:
                shutil.copyfileobj(file, copy)


def clear_killed_monitors(folder: Path, rank: int | None, most: int) -> None:
    """Removes the recordings of this rank's killed monitors, except the latest `most`. Of the older
    ones, the one that ran longest stays too, because a job that keeps failing at its start would
    otherwise push it out."""
    ends: dict[SpoolFolder, int] = {}
    with ignoring(OSError):
        for spool in SpoolFolder.all_in(folder, "monitor-"):
            with ignoring(OSError, ValueError):  # Another process has just cleared it away.
                if spool.manifest().get("rank") == rank and spool.is_abandoned():
                    ends[spool] = spool.modified_ns
    older = sorted(ends, key=ends.__getitem__)[: -max(most, 1)]
    for spool in sorted(older, key=lambda spool: ends[spool] - spool.began_ns)[:-1]:
        spool.remove()
