"""Works out when a GPU surely had work, and when it surely had none, from the program's own calls.

Here `thread` columns are the kernel's ids.
"""

import itertools

import numpy as np

from gilmon.activities import Activity
from gilmon.intervals import longest, union
from gilmon.model import GRID_NS, Activities, Ints, Spans
from gilmon.spool import layout
from gilmon.spool.reader import BlockRecords

# Past this many spans the briefest are dropped, which can only widen a range.
DEVICE_BUDGET = 50_000
_ROWS_REMEMBERED = 10_000
# Fewer steps that launch equally often do not show that each gives the device the same work.
_FEWEST_ALIKE_STEPS = 3
# Nor do they if the steps between two waits take a time that varies by more than this share.
_MOST_SPREAD = 0.1


class DeviceLog:
    def __init__(self, start: int) -> None:
        self._start = start
        self._found = Activities.empty()
        self._holds = self._waits = Spans.empty()
        # These sum the launches up at each step's end since the device was last drained, and then.
        self._counts = BlockRecords.empty()
        # Each row has a thread, a time in which it may have been ahead, and its mean step there.
        self._runs: list[tuple[int, int, int, int]] = []

    def add(self, records: BlockRecords, holds: Spans, open_hold: Spans, waits: Spans) -> None:
        """The holds and waits are those of the GIL in the same time."""
        if not len(records) and not len(self._found):
            return
        self._holds = Spans.join([self._holds[-_ROWS_REMEMBERED:], holds])
        self._waits = Spans.join([self._waits[-_ROWS_REMEMBERED:], waits])
        holds = Spans.join([self._holds, open_hold])
        found = [self._found]
        for tid in np.unique(records.tid).tolist():
            own = (spans[spans.thread == tid] for spans in (holds, self._waits))
            found += _of_thread(tid, records[records.tid == tid], *own)
        self._add_runs(records)
        joined = Activities.join(found)
        self._found = joined if len(joined) <= 2 * DEVICE_BUDGET else self._merged(joined)

    def _add_runs(self, records: BlockRecords) -> None:
        """A trainer may run many steps ahead before it waits. If those steps are alike, the length
        of that wait shows since which of them the device has been behind."""
        counted = np.isin(records.waker, (layout.LAUNCH_COUNT, layout.DEVICE_DRAINED))
        counts = BlockRecords.join([self._counts[-_ROWS_REMEMBERED:], records[counted]])
        drains = np.flatnonzero(counts.waker == layout.DEVICE_DRAINED)
        bounds = np.append(0, drains).tolist()
        self._counts = counts[bounds[-1] :]
        for first, last in itertools.pairwise(bounds):
            steps = np.count_nonzero(np.diff(counts.stack[first : last + 1]))
            if steps >= _FEWEST_ALIKE_STEPS and len(self._runs) < DEVICE_BUDGET:
                end = counts.time[last]
                has_waited = counts.began[last] < end
                since = _behind_since(counts[first : last + 1]) if has_waited else end
                step_ns = (end - counts.time[first]) // steps
                self._runs.append((counts.tid[last], since, end, step_ns))

    def activities(self) -> Activities:
        if not self._runs and not len(self._found):
            return self._found
        *spans, step_ns = np.reshape(self._runs, (-1, 4)).T
        # The first run may have set-up in it.
        low, high = np.percentile(step_ns[1:], (10, 90)) if len(step_ns) > 1 else (0, 0)
        runs = Activities.of(*spans, kind=Activity.DEVICE_BUSY)
        are_alike = high - low <= _MOST_SPREAD * high
        return self._merged(Activities.join([self._found, runs] if are_alike else [self._found]))

    def _merged(self, found: Activities) -> Activities:
        start = np.maximum(found.start, self._start)
        found = Activities(found.thread, start, found.end, found.kind)[found.end > start]
        parts = []
        for tid, kind in np.unique([found.thread, found.kind], axis=1).T.tolist():
            spans = union(found[(found.thread == tid) & (found.kind == kind)])
            parts.append(Activities.of(tid, spans.start, spans.end, kind))
        merged = Activities.join(parts)
        return merged[longest(merged, DEVICE_BUDGET)]


def _of_thread(tid: int, records: BlockRecords, holds: Spans, waits: Spans) -> list[Activities]:
    waited = records[np.isin(records.waker, (layout.DEVICE_BUSY, layout.DEVICE_DRAINED))]
    # Any call that released the GIL may have launched work that no hook saw.
    since = np.maximum(waited.began, _last_request(holds, waits, waited.woken))
    busy = Activities.of(tid, since, waited.time, Activity.DEVICE_BUSY)

    dry = records[records.waker == layout.DEVICE_DRY]
    # Whatever else is unseen, a thread launches nothing before it has the GIL back.
    drained = records.time[records.waker == layout.DEVICE_DRAINED]
    resumed = np.append(holds.start, 0)[np.searchsorted(holds.end, drained)]
    start = np.append(dry.began, drained)
    end = np.append(dry.time, np.maximum(resumed, drained + GRID_NS))
    return [busy, Activities.of(tid, start, end, Activity.DEVICE_DRY)]


def _last_request(holds: Spans, waits: Spans, times: Ints) -> Ints:
    """Returns when the thread had last asked for the GIL before each time, or else that time."""
    row = np.searchsorted(holds.start, times, "right") - 1
    acquired = np.append(holds.start, 0)[row]
    wait = np.searchsorted(waits.start, acquired) - 1
    has_waited = np.append(waits.end, 0)[wait] >= acquired - 2 * GRID_NS
    asked = np.where(has_waited, np.append(waits.start, 0)[wait], acquired)
    return np.where(row >= 0, asked, times)


def _behind_since(counts: BlockRecords) -> int:
    """Returns the last launch of the latest step in which the device can still have run dry. The
    last of the `counts` is at the end of the wait."""
    end = int(counts.time[-1])
    launches = np.diff(counts.stack) % 2**32
    steps = np.flatnonzero(launches)
    unlike = np.flatnonzero(launches[steps] != launches[steps[-1:]])
    steps = steps[unlike.max(initial=-1) + 1 :]
    if len(steps) < _FEWEST_ALIKE_STEPS:
        return end
    # All that was launched from a step on was done by the end, which bounds one step's work.
    to_come = np.arange(len(steps), 0, -1)
    began, launched = counts.time[steps], counts.began[steps + 1]
    most_work, least_work = (((end - times) / to_come).min() for times in (began, launched))
    # A device that ran dry in a step would have been done sooner than the wait shows. And it cannot
    # run dry if it gets a step's work more often than it gets through one.
    may_be_dry = end - launched <= to_come * most_work + GRID_NS
    may_be_dry[1:] &= np.maximum(np.diff(began), np.diff(launched)) >= least_work
    return int(launched[may_be_dry].max(initial=launched[0]))
