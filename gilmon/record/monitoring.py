"""Implements `gilmon.monitor`: a rolling recording, its figures and its dumps."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, positive
from gilmon.paths import prepare_output
from gilmon.record import broadcasts, ranks
from gilmon.record.attach_server import AttachServer
from gilmon.record.dumps import Dumps, clear_killed_monitors
from gilmon.record.extension import native
from gilmon.record.faults import contained
from gilmon.record.helper_thread import HelperThread
from gilmon.record.incidents import Incidents, Steps
from gilmon.record.recorder import recorder
from gilmon.record.spooling import Spooling
from gilmon.record.totals import Totals, overall
from gilmon.spool.folder import SpoolFolder

_MIN_BYTES = 1 << 20
_NEVER_NS = 2**62
_POLL_SECONDS = 0.001
_WATCH_SECONDS = 0.5
# This maps a pid to its running monitor. One `setdefault` decides between two threads that start
# one together.
_monitors: dict[int, monitor] = {}


class monitor:  # noqa: N801
    """Watches the GIL from now until `stop()`, in constant memory and disk.

    Args:
        folder: Where the rolling recording and the automatic dumps go.
        threshold: A wait of this many seconds, in any thread, is dumped. `None` turns that off.
        keep_seconds: How much a dump looks back, as far as `max_bytes` reaches.
        slow_step: A step that takes this many times as long as usual is dumped too.
        min_interval: The least number of seconds between automatic dumps, unless a stall is worse.
        max_dumps: Only so many automatic dumps are kept: the newest, and those of the worst stalls.
        max_bytes: The size of the rolling recording.
        hang_after: As for `gilmon.trace`.
    """

    # `gilmon run --monitor` makes one that ends if the program starts its own.
    _gives_way = False

    def __init__(
        self,
        folder: str | os.PathLike[str] = "gilmon-dumps",
        *,
        threshold: float | None = 0.25,
        slow_step: float | None = None,
        keep_seconds: float = 10.0,
        min_interval: float = 60.0,
        max_dumps: int = 10,
        max_bytes: int = 16 << 20,
        hang_after: float | None = None,
    ) -> None:
        threshold_ns = (
            _NEVER_NS if threshold is None else int(positive("threshold", threshold) * 1e9)
        )
        keep_seconds = positive("keep_seconds", keep_seconds)
        min_interval = 0 if min_interval == 0 else positive("min_interval", min_interval)
        max_dumps = int(positive("max_dumps", max_dumps))
        if positive("max_bytes", max_bytes) < _MIN_BYTES:
            raise GilmonError(f"max_bytes must be at least {_MIN_BYTES}.")
        hang_after = None if hang_after is None else positive("hang_after", hang_after)
        if slow_step is not None and positive("slow_step", slow_step) <= 1:
            raise GilmonError("slow_step must be more than 1.")
        self._pid = os.getpid()
        self._looks_for_slow_steps = slow_step is not None
        self._steps = Steps(slow_step, self._on_slow_step)
        self._dropped = 0
        self._totals = Totals()
        # The helper takes the monitor down, because no signal handler can interrupt that thread.
        self._helper = HelperThread(self._dump_if_due, self._end)
        self._running = ExitStack()
        self._incidents = Incidents(
            min_interval, self._steps, self._note_long_wait, self._helper.channel.wake
        )
        try:
            self._become_the_only_monitor()
            self._record(Path(folder), int(max_bytes), max_dumps)
            self._dumps = Dumps(self._spooling, keep_seconds, max_dumps, self._incidents.due)
            self._running.callback(self._close_spool)
            if hang_after is not None:
                self._running.enter_context(recorder.watchdog(hang_after))
            self._read_at = time.monotonic_ns()
            self._running.callback(self._in_own_process, native.stop_tally)
            native.start_tally(threading.get_native_id(), threshold_ns, self._helper.channel)
            with contained("the way in for `gilmon attach`"):
                self._running.enter_context(AttachServer().opened())
            self._running.enter_context(broadcasts.stepped.connected(self._steps.end))
            self._running.enter_context(broadcasts.joined_process_group.connected(self._on_job))
            self._helper.start("gilmon-dump")
            if slow_step is not None:  # From then on it looks for a step that does not end.
                self._helper.channel.wake()
            if job := ranks.from_process_group():
                self._on_job(job)
        except BaseException:
            self.stop()
            raise

    def _become_the_only_monitor(self) -> None:
        while (other := _monitors.setdefault(self._pid, self)) is not self:
            if other._gives_way:
                other.stop()
            elif not other._helper.is_stopping:
                raise GilmonError("a monitor is already running in this process.")
            native.sleep(_POLL_SECONDS)

    def _record(self, folder: Path, max_bytes: int, max_killed: int) -> None:
        stack = self._running
        rank = ranks.of_job()
        is_folder_ours = not folder.exists()
        target = prepare_output(folder / f"monitor-{self._pid}.json")
        if is_folder_ours:
            stack.callback(self._in_own_process, lambda: _remove_if_empty(target.parent))
        clear_killed_monitors(target.parent, rank.rank if rank else None, max_killed)
        spool = SpoolFolder.create(target, rank=rank.rank if rank else None)
        stack.callback(self._in_own_process, spool.remove)
        stack.enter_context(recorder.use(self.stop))
        stack.enter_context(broadcasts.forked.connected(self.stop))
        self._spooling = Spooling(spool, os.urandom(8).hex(), rank=rank, rolls_at=max_bytes // 2)

    def _close_spool(self) -> None:
        self._spooling.close()
        if self._pid == os.getpid() and not self._dumps.keep_if_due():
            self._spooling.folder.remove()  # The program may have moved it.

    def __enter__(self) -> monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def step(self) -> None:
        """Ends a step. Without it, each step of an optimizer does."""
        if not self._helper.is_stopping:
            recorder.mark_step()

    def _on_slow_step(self, seconds: float) -> None:
        self._note_stall(seconds, "a step was slow")
        self._helper.channel.wake()

    def _on_job(self, job: ranks.RankInfo) -> None:
        if job.world_size != 1:
            self._incidents.follow_the_job()
            with ignoring(OSError):
                self._spooling.folder.update(rank=job.rank)

    def stats(self) -> dict[str, float]:
        """Returns the figures since the previous call, or since the start. Times are milliseconds.

        The figures without a prefix are those of the thread that made the monitor.
        """
        self._require_running()
        own, everyone, dropped = native.take_tally()
        now = time.monotonic_ns()
        elapsed, self._read_at = now - self._read_at, now
        dropped, self._dropped = dropped - self._dropped, dropped
        return overall(own, everyone, elapsed, dropped)

    def totals(self) -> dict[str, Any]:
        """Returns the figures since the start, which reading does not reset: those of `stats()`,
        and `threads`, `wait_histogram` and `holders`."""
        self._require_running()
        rank = self._spooling.rank.info
        try:
            return self._totals.read(rank.rank if rank else None)
        except RuntimeError as error:
            pass_on_interruption(error)
            self._require_running()
            raise

    def prometheus(self) -> Any:
        """Returns a collector of the totals, for `prometheus_client.REGISTRY.register`."""
        from gilmon.record.prometheus import Collector

        return Collector(self.totals)

    def dump(self, path: str | os.PathLike[str]) -> Path:
        """Writes the last seconds as a trace, and returns its path."""
        self._require_running()
        return self._dumps.write(prepare_output(path))

    def stop(self) -> None:
        self._helper.stop()
        if not self._helper.tid or self._pid != os.getpid():
            self._end()

    def _end(self) -> None:
        try:
            self._running.close()
        finally:
            if _monitors.get(self._pid) is self:
                _monitors.pop(self._pid, None)

    def _require_running(self) -> None:
        if self._helper.is_stopping:
            raise GilmonError("the monitor has stopped.")

    def _in_own_process(self, action: Callable[[], None]) -> None:
        """Runs `action` except in a forked child, which must leave its parent's files alone."""
        if self._pid == os.getpid():
            action()

    def _note_stall(self, seconds: float, what: str) -> None:
        rank = self._spooling.rank.info
        self._incidents.note_stall(seconds, f"{what} on rank {rank.rank}" if rank else what)

    def _note_long_wait(self) -> None:
        if waited_ns := native.take_long_wait():
            has_no_gil = native.capabilities()["gil_disabled"]
            what = "was paused for long" if has_no_gil else "waited long for the GIL"
            self._note_stall(waited_ns / 1e9, f"a thread {what}")

    def _dump_if_due(self) -> float | None:
        if is_last := self._helper.is_stopping:
            native.flush()  # A long wait that has only just ended is dumped too.
        self._note_long_wait()
        if not is_last and (seconds := self._steps.stuck_for()):
            self._note_stall(seconds, "a step does not end")
        if is_last:
            self._incidents.stop()
        watching = _WATCH_SECONDS if self._looks_for_slow_steps else None
        pauses = self._incidents.look(), self._dumps.look(is_last), watching
        return min(filter(None, pauses), default=None)


def _remove_if_empty(folder: Path) -> None:
    with ignoring(OSError):
        folder.rmdir()
