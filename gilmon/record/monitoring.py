"""`gilmon.monitor`: a rolling recording, its figures and its dumps."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, positive
from gilmon.messages import notify
from gilmon.paths import prepare_output, writing
from gilmon.record import broadcasts, ranks, writer_process
from gilmon.record.door import Door
from gilmon.record.extension import native
from gilmon.record.faults import contained
from gilmon.record.helper_thread import HelperThread
from gilmon.record.recorder import recorder
from gilmon.record.spooling import Spooling
from gilmon.record.totals import Totals, overall
from gilmon.spool.folder import SpoolFolder

_MIN_BYTES = 1 << 20
_NEVER_NS = 2**62


class monitor:  # noqa: N801
    """Watches the GIL from now until `stop()`, in constant memory and disk.

    Args:
        folder: Where the rolling recording and the automatic dumps go.
        threshold: A wait of this many seconds, in any thread, is dumped. `None` turns that off.
        keep_seconds: How much a dump looks back, as far as `max_bytes` reaches.
        min_interval: The least number of seconds between automatic dumps.
        max_dumps: Only the latest so many automatic dumps are kept.
        max_bytes: The size of the rolling recording.
        hang_after: As for `gilmon.trace`.
    """

    _current: ClassVar[monitor | None] = None

    def __init__(
        self,
        folder: str | os.PathLike[str] = "gilmon-dumps",
        *,
        threshold: float | None = 0.25,
        keep_seconds: float = 10.0,
        min_interval: float = 60.0,
        max_dumps: int = 10,
        max_bytes: int = 16 << 20,
        hang_after: float | None = None,
    ) -> None:
        if monitor._current is not None:
            raise GilmonError("a monitor is already running in this process.")
        threshold_ns = (
            _NEVER_NS if threshold is None else int(positive("threshold", threshold) * 1e9)
        )
        self._keep_ns = int(positive("keep_seconds", keep_seconds) * 1e9)
        self._min_interval = 0 if min_interval == 0 else positive("min_interval", min_interval)
        self._max_dumps = positive("max_dumps", max_dumps)
        if positive("max_bytes", max_bytes) < _MIN_BYTES:
            raise GilmonError(f"max_bytes must be at least {_MIN_BYTES}.")
        native.capabilities()  # Fails before anything is made, where there is no native core.
        self._dumps: deque[Path] = deque()
        self._next_dump = 0.0
        self._pid = os.getpid()
        self._dropped = 0

        made_folder = not Path(folder).exists()
        target = prepare_output(Path(folder, f"monitor-{self._pid}.json"))
        with ExitStack() as stack:
            self._folder = SpoolFolder.create(target)
            stack.callback(self._remove_files, made_folder)
            stack.enter_context(recorder.use(self.stop))
            stack.enter_context(broadcasts.forked.connected(self.stop))
            self._spooling = Spooling(
                self._folder.main,
                os.urandom(8).hex(),
                rank=ranks.of_job(),
                size_limit=int(max_bytes) // 2,
            )
            stack.callback(self._spooling.close)
            if hang_after is not None:
                stack.enter_context(recorder.watchdog(positive("hang_after", hang_after)))
            self._dumper = HelperThread("gilmon-dump", native.LONG_WAIT, self._on_long_wait)
            stack.callback(self._stop_watching)
            self._read_at = time.monotonic_ns()
            self._totals = Totals()
            native.start_tally(threading.get_native_id(), threshold_ns)
            with contained("the way in for `gilmon attach`"):
                stack.enter_context(Door().opened())
            self._running: ExitStack | None = stack.pop_all()
        monitor._current = self

    def __enter__(self) -> monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stats(self) -> dict[str, float]:
        """Figures since the previous call, or since the start. Times are milliseconds.

        Those without a prefix are of the thread that made the monitor.
        """
        self._require_running()
        own, everyone, dropped = native.take_tally()
        now = time.monotonic_ns()
        elapsed, self._read_at = now - self._read_at, now
        dropped, self._dropped = dropped - self._dropped, dropped
        return overall(own, everyone, elapsed, dropped)

    def totals(self) -> dict[str, Any]:
        """Figures since the start, which reading does not reset: those of `stats()`, and
        `threads`, `wait_histogram` and `holders`."""
        self._require_running()
        rank = self._spooling.rank.info
        try:
            return self._totals.read(rank.rank if rank else None)
        except RuntimeError as error:
            pass_on_interruption(error)
            self._require_running()
            raise

    def dump(self, path: str | os.PathLike[str]) -> Path:
        """Writes the last seconds as a trace, and returns its path."""
        self._require_running()
        return self._dump(prepare_output(path))

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            monitor._current = None
            running.close()

    def _require_running(self) -> None:
        if self._running is None:
            raise GilmonError("the monitor has stopped.")

    def _dump(self, path: Path) -> Path:
        since_ns = time.time_ns() - self._keep_ns
        native.flush()
        _write_snapshot(self._folder, path, since_ns)
        return path

    def _on_long_wait(self) -> None:
        if not native.take_long_wait() or time.monotonic() < self._next_dump:
            return
        self._next_dump = time.monotonic() + self._min_interval
        rank = self._spooling.rank.info
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 10**6 % 1000:03}"
        name = f"stall-{stamp}.{f'rank{rank.rank}' if rank else f'pid{self._pid}'}.json.gz"
        try:
            self._dumps.append(self._dump(self._folder.path.with_name(name)))
            what = (
                "was paused for long"
                if native.capabilities()["gil_disabled"]
                else "waited long for the GIL"
            )
            notify(f"a thread {what}; see `gilmon report {self._dumps[-1]}`.")
            while len(self._dumps) > self._max_dumps:
                self._dumps.popleft().unlink(missing_ok=True)
        except (GilmonError, OSError) as error:
            notify(str(error))

    def _stop_watching(self) -> None:
        if self._pid == os.getpid():
            native.flush()  # A long wait that has only just ended is dumped too.
            self._dumper.stop()
            native.stop_tally()

    def _remove_files(self, made_folder: bool) -> None:
        if self._pid == os.getpid():
            self._folder.remove()
            if made_folder:
                with ignoring(OSError):
                    self._folder.path.parent.rmdir()


def _write_snapshot(source: SpoolFolder, path: Path, since_ns: int) -> None:
    snapshot = SpoolFolder.create(source.path / "snapshot")
    try:
        with writing(path):
            _copy_spool(source.main, snapshot.main)
            snapshot.update(since=since_ns)
            writer_process.write("convert", source=snapshot.path, path=path)
    finally:
        snapshot.remove()


def _copy_spool(source: Path, target: Path) -> None:
    """The writer may be rotating the two files meanwhile."""
    with ExitStack() as stack:
        files = []
        for name in (str(source), f"{source}.old"):
            with ignoring(FileNotFoundError):
                files.append(stack.enter_context(open(name, "rb")))
        if len(files) == 2 and os.path.sameopenfile(files[0].fileno(), files[1].fileno()):
            files.pop()
        for file, name in zip(files, (str(target), f"{target}.old"), strict=False):
            with open(name, "wb") as copy:
                shutil.copyfileobj(file, copy)
