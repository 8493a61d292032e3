"""Implements `gilmon.expect`. csrc/hooks/hold_watch.h says which holds count."""

import contextlib
import gc
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from gilmon.activities import PROBE_THREAD
from gilmon.errors import GilmonError, positive
from gilmon.record.extension import native
from gilmon.record.session import Options, Session

# A hold is seen this soon after it begins, and again as soon.
_PROBE_SECONDS = 0.0002
_only_one = threading.Lock()


@contextlib.contextmanager
def expect(max_hold: float = 0.005) -> Iterator[None]:
    """Raises AssertionError if the block would keep another thread from the GIL for longer than
    `max_hold` seconds. The threads that the block starts, and idle pools', are watched too."""
    max_hold = positive("max_hold", max_hold)
    __tracebackhide__ = True  # pytest then shows the block, and not this function.
    others = _other_threads()
    with tempfile.TemporaryDirectory(prefix="gilmon-expect-") as folder:
        session = Session(Options(Path(folder, "trace.json"), profiler=None, children=False))
        with _watched(session) as holds:
            yield
        own = [hold for hold in holds if hold[0] not in others]
        tid, held_ns, seen_at_ns = max(own, key=lambda hold: hold[1], default=(0, 0, 0))
        if held_ns > max_hold * 1e9:
            raise AssertionError(
                f"the GIL was held for at least {held_ns / 1e6:,.1f} ms, over the limit of "
                f"{max_hold * 1e3:g} ms{_where(session.path, tid, seen_at_ns)}"
            )


def _other_threads() -> set[int | None]:
    """An executor's idle worker does nothing unless the block gives it work."""
    frames = sys._current_frames()
    return {
        thread.native_id
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and (frame := frames.get(thread.ident or 0))
        if not frame.f_code.co_filename.endswith("/futures/thread.py")
    }


@contextlib.contextmanager
def _watched(session: Session) -> Iterator[list[tuple[int, int, int]]]:
    """The list is filled at the end."""
    holds: list[tuple[int, int, int]] = []
    has_ended = threading.Event()

    def probe() -> None:
        while not has_ended.is_set():
            native.sleep(_PROBE_SECONDS)

    if not _only_one.acquire(blocking=False):
        raise GilmonError("gilmon.expect is already running in this process.")
    with ExitStack() as stack:
        stack.callback(_only_one.release)
        session.start()
        stack.callback(session.stop)
        # A collection walks what the rest of the program has made, at a moment of its own choosing.
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        # Python rounds the interval down to microseconds.
        stack.callback(sys.setswitchinterval, sys.getswitchinterval() + 5e-7)
        sys.setswitchinterval(_PROBE_SECONDS)
        prober = threading.Thread(target=probe, name=PROBE_THREAD, daemon=True)
        prober.start()
        stack.callback(prober.join)
        stack.callback(has_ended.set)
        native.set_probe(prober.native_id or 0)
        watcher = threading.Thread(
            target=lambda: holds.extend(native.watch_holds()), name="gilmon-expect", daemon=True
        )
        stack.callback(native.set_probe, 0)
        watcher.start()
        stack.callback(watcher.join)
        # The callbacks run last to first, and only this lets the watcher end.
        stack.callback(native.set_probe, 0)
        yield holds


def _where(path: Path, tid: int, seen_at_ns: int) -> str:
    from gilmon.analysis.findings import words
    from gilmon.loading import load_job, load_tables
    from gilmon.traces.sources import Source

    sources = [Source(path)]
    job = load_job([path], PROBE_THREAD, False, 1, None, (0, None), sources)
    blame = load_tables(job, sources)["blame"]
    rows = [
        (start, file, line)
        for who, start, file, line in zip(
            *map(blame.__getitem__, ("tid", "start_ns", "file", "line")), strict=True
        )
        if who == tid and start <= seen_at_ns and file
    ]
    place = max(rows, default=(0, "", 0))[1:]
    for site in (culprit.site for culprit in job.culprits):
        if site.frame and (site.frame.file, site.frame.line) == place:
            details = filter(None, (site.frame.source, words.native_chain(site)))
            return "\n  ".join([f", at {site.frame.file}:{site.frame.line}", *details])
    return ""
