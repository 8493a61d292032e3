"""Finds whom a thread waited for where no lock says so: in a pipe, or in native code.

Such a wait is a *sleep*, a time in which the thread neither held the GIL nor wanted it. Here
`thread` columns are the kernel's ids.
"""

from dataclasses import replace

import numpy as np

from gilmon.activities import Activity, Blocked
from gilmon.intervals import Coverage, containing, union
from gilmon.model import Activities, Blocks, Ints, Mask, Spans, T
from gilmon.spool.layout import Mark
from gilmon.spool.reader import Marks

_SHORTEST_NS = 200_000
# A sleep is judged once the thread has run again, which may be some batches later.
_ROWS_REMEMBERED = 10_000
# A thread that sleeps until a callback ends wakes within this time of that end, or within this
# share of the time that the callbacks waited.
_PROMPT_NS = 2_000_000
_PROMPT_SHARE = 0.25
# Otherwise the callbacks must stop when the thread wakes. See `_callbacks_continue`.
_IN_STEP_SHARE = 0.15
_FEWEST_SLEEPS = 3
_MOST_CONTINUED_SHARE = 1 / 3


class Sleeps:
    def __init__(self) -> None:
        self._active_until: dict[int, int] = {}
        self._locks = Blocks.empty()
        self._sightings = Blocks.empty()
        self._awaits = Marks.empty()
        self._pinning = Spans.empty()
        self._callback_holds = Spans.empty()
        self._callback_waits = Spans.empty()
        # For each sleeping thread, this adds up the sleeps in which a callback waited, the time
        # that callbacks waited in them, and the part of that time in sleeps after which the
        # callbacks continued.
        self._evidence: dict[int, Ints] = {}
        # These are the length of its last such sleep, and how long after a callback that ended.
        self._latest: dict[int, tuple[int, int]] = {}

    def note(self, marks: Marks, activities: Activities, locks: Blocks, sightings: Blocks) -> None:
        self._awaits = _extended(self._awaits, marks.of_kind(Mark.AWAITS_WORKER))
        self._pinning = _extended(self._pinning, activities.of_kind(Activity.PINNING))
        self._locks = _extended(self._locks, locks)
        self._sightings = _extended(self._sightings, sightings)

    def note_callbacks(self, holds: Spans, waits: Spans) -> None:
        """Takes the holds and waits of the threads that Python did not start."""
        self._callback_holds = _extended(self._callback_holds, holds)
        self._callback_waits = _extended(self._callback_waits, waits)

    def explained(
        self, holds: Spans, waits: Spans, trainers: set[int], pinners: list[int]
    ) -> Blocks:
        """Returns the sleeps that these holds and waits end, if a waker can be named for them."""
        if not len(self._awaits) and not len(self._callback_waits):
            self._active_until.clear()
            return Blocks.empty()
        found = []
        watched = [*trainers, *pinners]
        active = Spans.join([spans[np.isin(spans.thread, watched)] for spans in (holds, waits)])
        for tid in np.unique(active.thread).tolist():
            sleeps = self._sleeps(tid, active[active.thread == tid].by_start())
            is_pinner = tid in pinners
            if is_pinner:
                sleeps = sleeps[Coverage(self._pinning).within(sleeps) == 0]
            awaits = self._awaits if is_pinner else self._awaits[self._awaits.tid == tid]
            worker = np.append(awaits.value, 0)[np.searchsorted(awaits.time, sleeps.end) - 1]
            found.append(replace(sleeps, waker=worker)[worker != 0])
            if not is_pinner and len(self._callback_waits):
                found.append(self._for_callbacks(tid, sleeps[worker == 0]))
        return Blocks.join(found)

    def _sleeps(self, tid: int, active: Spans) -> Blocks:
        start = np.append(self._active_until.get(tid, active.start[0]), active.end[:-1])
        self._active_until[tid] = int(active.end[-1])
        sleeps = Blocks.of(tid, start, active.start, Blocked.WORKER)
        sleeps = sleeps[sleeps.duration >= _SHORTEST_NS]
        sleeps = sleeps[Coverage(self._locks[self._locks.thread == tid]).within(sleeps) == 0]
        seen = self._sightings[self._sightings.thread == tid]
        site = np.zeros(len(sleeps), np.int64)
        rows = containing(sleeps, seen.end)
        site[rows[rows >= 0]] = seen.site[rows >= 0]
        return replace(sleeps, site=site)

    def _for_callbacks(self, tid: int, sleeps: Blocks) -> Blocks:
        waited = Coverage(union(self._callback_waits)).within(sleeps)
        holds = self._callback_holds
        last = np.searchsorted(holds.start, sleeps.end) - 1
        rows = np.flatnonzero((waited > 0) & (last >= 0))
        sleeps = sleeps[rows]
        waited = waited[rows]
        last = last[rows]
        lag = np.maximum(sleeps.end - holds.end[last], 0)
        continued = _callbacks_continue(holds, last, lag, self._are_timed(tid, sleeps, lag))
        tally = np.array([len(sleeps), waited.sum(), waited[continued].sum()])
        self._evidence[tid] = self._evidence.get(tid, 0) + tally
        is_prompt = (lag <= np.maximum(_PROMPT_NS, _PROMPT_SHARE * waited)) & (
            lag < sleeps.duration
        )
        kind = np.full(len(sleeps), Blocked.CALLBACK)
        return replace(sleeps, kind=kind, waker=holds.thread[last], lag=lag)[is_prompt]

    def _are_timed(self, tid: int, sleeps: Blocks, lag: Ints) -> Mask:
        """A timer can keep in step with regular callbacks by chance. Its sleeps' length is then
        steadier than their lag behind a callback."""
        length_before, lag_before = self._latest.get(tid, (0, 0))
        lengths, lags = np.append(length_before, sleeps.duration), np.append(lag_before, lag)
        self._latest[tid] = int(lengths[-1]), int(lags[-1])
        is_timed: Mask = np.abs(np.diff(lengths)) < np.abs(np.diff(lags))
        return is_timed

    def are_credible(self, blocks: Blocks) -> Mask:
        """Returns false for each sleep that is put down to a callback on too little evidence.

        One sleep can end just after a callback by chance, so all of a thread's are weighed
        together.
        """
        dependent = [
            tid
            for tid, (count, waited, continued) in self._evidence.items()
            if count >= _FEWEST_SLEEPS and continued <= _MOST_CONTINUED_SHARE * waited
        ]
        credible: Mask = (blocks.kind != Blocked.CALLBACK) | np.isin(blocks.thread, dependent)
        return credible


def _callbacks_continue(holds: Spans, last: Ints, lag: Ints, is_timed: Mask) -> Mask:
    """Returns whether each sleep ended at an arbitrary time between callbacks that then continued
    at the same rate.

    A single further callback does not count, because freeing the function that was called takes the
    GIL too.
    """
    interval = holds.end[last] - holds.end[np.maximum(last - 1, 0)]
    later = np.minimum(last + 2, len(holds) - 1)
    stay_regular = (later == last + 2) & (holds.end[later] - holds.end[last] <= 4 * interval)
    continued: Mask = stay_regular & (is_timed | (lag > _IN_STEP_SHARE * interval))
    return continued


def _extended(table: T, rows: T) -> T:
    return type(table).join([table[-_ROWS_REMEMBERED:], rows]) if len(rows) else table
