"""Pairs the GIL's events into holds and waits, folding holds where there are too many to show."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gilmon.intervals import Coverage, group, max_by, run_starts, sum_by
from gilmon.model import GRID_NS, Ints, Mask, Spans
from gilmon.spool.layout import ACQUIRE, GAP, RELEASE, WAIT
from gilmon.spool.reader import Events

# With more holds than this in a process, uncontended ones are folded.
HOLD_BUDGET = 200_000
# Threads that pass the GIL around in a tight loop make nearly every hold a contended one. Past
# this many, the briefest are folded too, but only while the same threads wait, so that the wait
# they caused stays exact.
CONTENDED_BUDGET = 300_000
_BRIEF_NS = 100_000
# A folded slice spans at most this fraction of the recording.
_BUCKETS = 20_000


def pair_events(blocks: Iterable[Events], start: int, end: int, fold: bool) -> tuple[Spans, Spans]:
    """Holds and waits between `start` and `end`, with thread ids in `thread`.

    What is still open at `end` ends there: a hold that never ended is the one that matters most.
    """
    holds, waits = [], []
    pending = Events(*(np.empty(0, np.int64) for _ in range(3)))
    open_hold = open_waits = Spans.empty()
    previous_time, contended_count = 0, 0
    bucket_ns = max((end - start) // _BUCKETS, 1)
    for block in blocks:
        if not len(block.time):
            continue
        time = _strictly_increasing(block.time, previous_time)
        previous_time = int(time[-1])
        events = Events(
            np.concatenate((pending.time, time)),
            np.concatenate((pending.kind, block.kind)),
            np.concatenate((pending.tid, block.tid)),
        )
        new_holds, holding = _pair_holds(events)
        new_waits, waiting = _pair_waits(events)
        rows = np.sort(np.concatenate((holding, waiting)))
        pending = Events(events.time[rows], events.kind[rows], events.tid[rows])
        open_hold = Spans.of(events.tid[holding], events.time[holding], end)
        open_waits = Spans.of(events.tid[waiting], events.time[waiting], end)

        new_holds, new_waits = _as_holds(_clip(new_holds, start, end)), _clip(new_waits, start, end)
        if fold:
            waiters = Coverage(Spans.join([new_waits, _clip(open_waits, start, end)]))
            contended = waiters.within(new_holds) > 0
            contended_count += int(contended.sum())
            brief = _BRIEF_NS if contended_count > CONTENDED_BUDGET else 0
            exact = contended & (new_holds.duration >= brief)
            new_holds = _fold(new_holds, exact, waiters, bucket_ns)
        holds.append(new_holds)
        waits.append(new_waits)
    holds.append(_as_holds(_clip(open_hold, start, end)))
    waits.append(_clip(open_waits, start, end))
    return Spans.join(holds).by_start(), Spans.join(waits).by_start()


def _strictly_increasing(time: Ints, after: int) -> Ints:
    ramp = np.arange(1, len(time) + 1) * GRID_NS
    return np.maximum.accumulate(np.maximum(time - ramp, after)) + ramp


def _clip(spans: Spans, start: int, end: int) -> Spans:
    if len(spans) and (spans.start.min() < start or spans.end.max() > end):
        spans = replace(spans, start=np.maximum(spans.start, start), end=np.minimum(spans.end, end))
    return spans if (spans.end > spans.start).all() else spans[spans.end > spans.start]


def _as_holds(spans: Spans) -> Spans:
    return Spans.of(spans.thread, spans.start, spans.end, 1, spans.duration)


def _pair_holds(events: Events) -> tuple[Spans, Ints]:
    """The holds that ended, and the row of an acquire that has no release yet."""
    rows = np.flatnonzero(events.kind != WAIT)
    kind = events.kind[rows]
    paired = np.flatnonzero((kind[:-1] == ACQUIRE) & (kind[1:] == RELEASE))
    first, second = rows[paired], rows[paired + 1]
    holds = Spans.of(events.tid[first], events.time[first], events.time[second])
    return holds, rows[-1:][kind[-1:] == ACQUIRE]


def _pair_waits(events: Events) -> tuple[Spans, Ints]:
    """The waits that ended, and the rows of those that have not."""
    if not (events.kind == WAIT).any():
        return Spans.empty(), np.empty(0, np.int64)
    gaps_before = np.cumsum(events.kind == GAP)
    rows = np.flatnonzero(events.kind <= ACQUIRE)
    rows = rows[np.argsort(events.tid[rows], kind="stable")]
    is_wait = events.kind[rows] == WAIT
    is_first = run_starts(events.tid[rows], gaps_before[rows])
    follows_wait = np.append(False, is_wait[:-1]) & ~is_first
    began = rows[np.maximum.accumulate(np.where(follows_wait, 0, np.arange(len(rows))))]
    ended = ~is_wait & follows_wait
    is_open = is_wait & np.append(is_first[1:], True) & (gaps_before[rows] == gaps_before[-1])
    waits = Spans.of(
        events.tid[rows[ended]], events.time[began[ended]], events.time[rows[ended]] - GRID_NS
    )
    return waits, began[is_open]


def _fold(holds: Spans, exact: Mask, waiters: Coverage, bucket_ns: int) -> Spans:
    """Joins each thread's successive holds, other than `exact` ones, while no wait begins or
    ends."""
    if not len(holds):
        return holds
    stretch = waiters.stretch(holds.start)
    alone = exact | (stretch != waiters.stretch(holds.end - 1))
    period = np.cumsum(run_starts(stretch, holds.start // bucket_ns, np.cumsum(alone)) | alone)
    period += np.cumsum(np.append(False, alone[:-1]))
    first, groups = group(period, holds.thread)
    last = max_by(groups, np.arange(len(holds)), len(first)).astype(np.int64)
    return Spans.of(
        holds.thread[first],
        holds.start[first],
        holds.end[last],
        np.bincount(groups),
        sum_by(groups, holds.value, len(first)),
    )
