"""Steps and timed spans, from a spool's marks."""

import itertools
from dataclasses import dataclass

import numpy as np

from gilmon.activities import Activity
from gilmon.intervals import run_starts
from gilmon.model import GRID_NS, Ints, Mask, Spans
from gilmon.spool.layout import Mark
from gilmon.spool.reader import Spool

# Blame uses every collection. The trace shows the longest so many.
COLLECTION_BUDGET = 50_000


@dataclass
class Marks:
    time: Ints
    tid: Ints
    kind: Ints
    value: Ints

    @classmethod
    def read(cls, spool: Spool) -> "Marks":
        packed = spool.marks["tid_and_kind"].astype(np.int64)
        time = np.maximum.accumulate(spool.clock.times(spool.marks["ticks"]))
        return cls(time, packed >> 8, packed & 255, spool.marks["value"].astype(np.int64))

    def __getitem__(self, rows: Ints | Mask) -> "Marks":
        return Marks(self.time[rows], self.tid[rows], self.kind[rows], self.value[rows])

    def of_kind(self, *kinds: Mark) -> "Marks":
        return self[np.isin(self.kind, kinds)]


def activities(marks: Marks, start: int, end: int) -> Spans:
    """The outermost spans of each kind on each thread. One that never ended runs to `end`."""
    marks = marks.of_kind(Mark.SPAN_BEGIN, Mark.SPAN_END)
    marks = marks[marks.value <= max(Activity)]
    marks = marks[np.lexsort((marks.value, marks.tid))]
    bounds = np.append(np.flatnonzero(run_starts(marks.tid, marks.value)), len(marks.time))
    tables = []
    for first, last in itertools.pairwise(bounds):
        time = marks.time[first:last]
        depth = np.cumsum(np.where(marks.kind[first:last] == Mark.SPAN_BEGIN, 1, -1))
        depth -= np.minimum(np.minimum.accumulate(depth), 0)  # An end may have no beginning.
        change = np.diff((depth > 0).astype(np.int64), prepend=0, append=0)
        time = np.clip(np.append(time, end + GRID_NS), start, end + GRID_NS)
        # Ended one grid step early, so that two spans never touch.
        tables.append(
            Spans.of(
                marks.tid[first], time[change > 0], time[change < 0] - GRID_NS, marks.value[first]
            )
        )
    spans = Spans.join(tables)
    return spans[spans.duration > 0].by_start()


def with_fewer_collections(spans: Spans) -> Spans:
    """A program can collect its youngest generation thousands of times a second."""
    collections = np.flatnonzero(spans.label <= Activity.GC_2)
    keep = np.ones(len(spans.start), bool)
    keep[collections[np.argsort(-spans.duration[collections])[COLLECTION_BUDGET:]]] = False
    return spans[keep]


def steps(marks: Marks, spans: Spans, began: int) -> tuple[Spans, bool]:
    """The steps since the recording `began`, and whether the program marked them itself."""
    ends = marks.of_kind(Mark.STEP)
    explicit = bool(len(ends.time))
    if not explicit:
        ends = marks.of_kind(Mark.OPTIMIZER_STEP)
        if not len(ends.time):
            return Spans.empty(), False
        # Of several optimizers the busiest counts, and of equals the one that steps last.
        optimizers, counts = np.unique(ends.value, return_counts=True)
        busiest = np.isin(ends.value, optimizers[counts == counts.max()])
        ends = ends[ends.value == ends.value[busiest][-1]]
        # What came before the first batch was set-up.
        loading = spans.labelled(Activity.DATA)
        began = int(loading.start[0]) if len(loading) and loading.start[0] < ends.time[0] else began
    start = np.append(began, ends.time[:-1])
    return Spans.of(
        ends.tid, start, ends.time - GRID_NS, np.arange(len(start)), _run_queue(marks, ends)
    )[ends.time - GRID_NS > start], explicit


def _run_queue(marks: Marks, ends: Marks) -> Ints:
    """Each step's time on the run queue, from the reading taken just before each step's mark."""
    readings = marks.of_kind(Mark.RUN_QUEUE)
    readings = readings[readings.tid == ends.tid[0]]
    if not len(readings.time):
        return np.zeros(len(ends.time), np.int64)
    total_us = np.append(0, np.cumsum(np.diff(readings.value) % 2**32))
    at_end = total_us[np.maximum(np.searchsorted(readings.time, ends.time, "right") - 1, 0)]
    return np.diff(at_end, prepend=0) * 1000
