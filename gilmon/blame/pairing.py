"""Pairs the GIL's events into holds and waits. Here `thread` columns are the kernel's ids."""

from dataclasses import replace

import numpy as np

from gilmon.intervals import run_starts, union
from gilmon.model import GRID_NS, Holds, Ints, S, Spans, Waits
from gilmon.spool.layout import ACQUIRE, GAP, RELEASE, WAIT
from gilmon.spool.reader import Events


class Pairing:
    """Remembers only the events that began a hold, a wait or a gap that has not ended.

    What came before `start` is cut off.
    """

    def __init__(self, start: int) -> None:
        self._start = start
        self._open = Events.empty()
        self._gaps: list[Spans] = []

    def add(self, events: Events) -> tuple[Holds, Waits]:
        """Returns the holds and waits that these events end, in order of start."""
        if not len(events):
            return Holds.empty(), Waits.empty()
        events = Events.join([self._open, events])
        holds, holding = _pair_holds(events)
        waits, waiting = _pair_waits(events)
        # A gap lasts until the next event.
        gaps = np.flatnonzero(events.kind == GAP)
        ended = gaps[gaps < len(events) - 1]
        goes_on = gaps[gaps == len(events) - 1]
        if len(ended):
            self._gaps.append(Spans.of(0, events.time[ended], events.time[ended + 1]))
        self._open = events[np.sort(np.concatenate((holding, waiting, goes_on)))]
        return _as_holds(self._clipped(holds)), self._clipped(waits)

    def still_open(self, until: int) -> tuple[Holds, Waits]:
        """Returns the open holds and waits as if they ended at `until`.

        They must be counted, because a hold that never ends is the one that matters most.
        """
        spans = Waits.of(self._open.tid, self._open.time, until)
        holds = spans[self._open.kind == ACQUIRE]
        waits = spans[self._open.kind == WAIT]
        return _as_holds(self._clipped(holds)), self._clipped(waits)

    def gaps(self, until: int) -> Spans:
        """Returns the stretches of time so far whose events are missing."""
        still_open = Spans.of(0, self._open.time[self._open.kind == GAP], until)
        self._gaps = [union(Spans.join(self._gaps))]
        return self._clipped(union(Spans.join([*self._gaps, still_open])))

    def _clipped(self, spans: S) -> S:
        if len(spans) and spans.start[0] < self._start:
            spans = replace(spans, start=np.maximum(spans.start, self._start))
        return spans[spans.end > spans.start]


def _as_holds(spans: Spans) -> Holds:
    return Holds.of(spans.thread, spans.start, spans.end, held=spans.duration, count=1)


def _pair_holds(events: Events) -> tuple[Spans, Ints]:
    """Returns the holds that ended, and the row of an acquire that has no release yet."""
    rows = np.flatnonzero(events.kind != WAIT)
    kind = events.kind[rows]
    paired = np.flatnonzero((kind[:-1] == ACQUIRE) & (kind[1:] != ACQUIRE))
    first, second = rows[paired], rows[1:][paired]
    holds = Spans(events.tid[first], events.time[first], events.time[second])
    return holds, rows[-1:][kind[-1:] == ACQUIRE]


def _pair_waits(events: Events) -> tuple[Waits, Ints]:
    """Returns the waits that ended, and the rows of the events that began the others."""
    # An acquire straight after the same thread's release ends no wait, and most are such.
    matters = events.kind <= ACQUIRE
    matters[1:] &= (
        (events.kind[1:] == WAIT)
        | (events.kind[:-1] != RELEASE)
        | (events.tid[1:] != events.tid[:-1])
    )
    rows = np.flatnonzero(matters)
    gaps = np.flatnonzero(events.kind == GAP)
    rows = rows[np.argsort(events.tid[rows], kind="stable")]
    gaps_before = np.searchsorted(gaps, rows)
    is_wait = events.kind[rows] == WAIT
    is_first = run_starts(events.tid[rows], gaps_before)
    follows_wait = np.roll(is_wait, 1) & ~is_first
    began = rows[np.maximum.accumulate(np.where(follows_wait, 0, np.arange(len(rows))))]
    ended = np.flatnonzero(~is_wait & follows_wait)
    is_last = is_wait & np.roll(is_first, -1)
    is_open = is_last & (gaps_before == len(gaps))
    # A wait that runs into a gap has lasted at least until then.
    cut_off = is_last & ~is_open
    first = np.append(began[ended], began[cut_off])
    last = np.append(rows[ended], gaps[gaps_before[cut_off]])
    waits = Waits.of(events.tid[first], events.time[first], events.time[last] - GRID_NS)
    return waits[np.argsort(first, kind="stable")], began[is_open]
