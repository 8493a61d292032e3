"""Finds steps and timed spans in the marks that the program's threads leave."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gilmon.activities import FIRST_GROUP, Activity
from gilmon.intervals import FOREVER, longest, run_starts
from gilmon.model import GRID_NS, Activities, Ints, Spans, Steps, T
from gilmon.spool.layout import Mark
from gilmon.spool.reader import Marks

# Blame uses every collection, but the trace shows only this many of the longest, because a program
# can collect its youngest generation thousands of times a second.
COLLECTION_BUDGET = 50_000
_PHASES = (Activity.DATA, Activity.BACKWARD, Activity.COLLECTIVE, Activity.BARRIER)
_OF_STEPS = (Mark.STEP, Mark.OPTIMIZER_STEP, Mark.RUN_QUEUE, Mark.CPU_TIME, Mark.STEP_NUMBER)


class MarkLog:
    def __init__(self, start: int) -> None:
        self._start = start
        # For each thread id and activity, this has how deeply it is nested, and when the outermost
        # span began.
        self._open: dict[tuple[int, int], tuple[int, int]] = {}
        self._collections = Activities.empty()
        self._others: list[Activities] = []
        self._step_marks: list[Marks] = []
        self._group_marks: list[Marks] = []
        self.trainers: set[int] = set()

    def add(self, marks: Marks) -> Activities:
        """Returns the spans that these marks end: the outermost of each kind on each thread."""
        if len(of_steps := marks.of_kind(*_OF_STEPS)):
            self._step_marks.append(of_steps)
            self.trainers.update(of_steps.tid.tolist())
        if len(groups := marks.of_kind(Mark.GROUP)):
            self._group_marks.append(groups)
        marks = marks.of_kind(Mark.SPAN_BEGIN, Mark.SPAN_END)
        marks = marks[marks.value <= max(Activity)]
        if not len(marks):
            return Activities.empty()
        marks = marks[np.lexsort((marks.value, marks.tid))]
        bounds = np.append(np.flatnonzero(run_starts(marks.tid, marks.value)), len(marks))
        ended = Activities.join([self._pair(marks[a:b]) for a, b in itertools.pairwise(bounds)])
        is_collection = ended.kind <= Activity.GC_2
        if not is_collection.all():
            self._others.append(ended[~is_collection])
            self.trainers.update(ended.of_kind(*_PHASES).thread.tolist())
        collections = Activities.join([self._collections, ended[is_collection]])
        self._collections = collections[longest(collections, COLLECTION_BUDGET)]
        return ended

    def _pair(self, marks: Marks) -> Activities:
        tid, kind = key = int(marks.tid[0]), int(marks.value[0])
        before, since = self._open.pop(key, (0, 0))
        time = np.append(since, np.maximum(marks.time, self._start))
        depth = np.cumsum(np.append(before, np.where(marks.kind == Mark.SPAN_BEGIN, 1, -1)))
        depth -= np.minimum(np.minimum.accumulate(depth), 0)  # An end may have no beginning.
        change = np.diff((depth > 0).astype(np.int64), prepend=0)
        begins, ends = time[change > 0], time[change < 0]
        if depth[-1]:
            self._open[key] = int(depth[-1]), int(begins[-1])
        # Each span ends one grid step early, so that two spans never touch.
        spans = Activities.of(tid, begins[: len(ends)], ends - GRID_NS, kind=kind)
        return spans[spans.duration > 0]

    def still_open(self, until: int) -> Activities:
        tids = [tid for tid, _ in self._open]
        kinds = [kind for _, kind in self._open]
        spans = Activities.of(tids, [since for _, since in self._open.values()], until, kind=kinds)
        return spans[spans.duration > 0]

    def activities(self, until: int) -> Activities:
        return Activities.join(
            [self._collections, *self._others, self.still_open(until)]
        ).by_start()

    def group_waits(self) -> Activities:
        """Returns the waits for other ranks once more, by the group that each was for."""
        marks = Marks.join(self._group_marks)
        waits = Activities.join(self._others).of_kind(Activity.BACKWARD, Activity.COLLECTIVE)
        found = []
        for tid in np.unique(marks.tid).tolist():
            own, spans = marks[marks.tid == tid], waits[waits.thread == tid]
            spans = spans[np.argsort(spans.end)]
            rows = np.searchsorted(spans.end, own.time) - 1
            is_first = run_starts(rows) & (rows >= 0)
            found.append(replace(spans[rows[is_first]], kind=FIRST_GROUP + own.value[is_first]))
        return Activities.join(found)

    def step_ends_and_phases(self, since: int) -> Spans:
        """Returns the ends of steps and the phases within them, at least those after `since`."""
        ends = Marks.join(_recent_tables(self._step_marks, lambda marks: marks.time[-1] > since))
        others = Activities.join(
            _recent_tables(self._others, lambda spans: spans.end.max() > since)
        )
        phases = Activities.join([others, self.still_open(FOREVER)]).of_kind(*_PHASES)
        return Spans.join([Spans(ends.tid, ends.time, ends.time), phases])

    def steps(self, began: int, until: int, readings: Marks) -> tuple[Steps, bool]:
        """Returns the steps since the recording `began`, and whether the program marked them.

        `readings` are the threads' CPU and run-queue times, taken now and then, in nanoseconds.
        """
        marks = Marks.join(self._step_marks)
        ends = marks.of_kind(Mark.STEP)
        explicit = bool(len(ends))
        if not explicit:
            ends = marks.of_kind(Mark.OPTIMIZER_STEP)
            if not len(ends):
                return Steps.empty(), False
            # Of several optimizers the busiest counts, and of equals the one that steps last.
            optimizers, counts = np.unique(ends.value, return_counts=True)
            busiest = np.isin(ends.value, optimizers[counts == counts.max()])
            ends = ends[ends.value == ends.value[busiest][-1]]
            # What came before the first batch was set-up.
            loading = self.activities(until).of_kind(Activity.DATA)
            if len(loading) and loading.start[0] < ends.time[0]:
                began = int(loading.start[0])
        start, end = np.append(began, ends.time[:-1]), ends.time - GRID_NS
        # A window that a profiler opened in `step()` begins just after the step does.
        spans = Spans(ends.tid, np.maximum(start, self._start), end)
        queued, cpu = (
            _spent(spans, marks.of_kind(kind), readings.of_kind(kind))
            for kind in (Mark.RUN_QUEUE, Mark.CPU_TIME)
        )
        steps = Steps(**vars(spans), number=np.arange(len(ends)), run_queue=queued, cpu=cpu)
        return steps[steps.duration > 0], explicit

    def as_the_program_counts(self, steps: Steps, began: int, is_attached: bool) -> Steps:
        """Gives the steps the program's own numbers, for a recording that joined the program late.

        Each rank's recording joins at a different moment. The first step began unseen, and is left
        out, unless it is the program's first.
        """
        numbers = Marks.join(self._step_marks).of_kind(Mark.STEP_NUMBER)
        if self._start > began or not len(numbers) or numbers.value[0] or is_attached:
            steps = steps[(steps.number > 0) & (steps.start > self._start)]
        if not len(numbers) or not len(steps):
            return steps
        last = numbers.value[np.searchsorted(numbers.time, steps.end[-1] + GRID_NS, "right") - 1]
        return replace(steps, number=steps.number + max(last - steps.number[-1], 0))


def _recent_tables(tables: list[T], is_recent: Callable[[T], object]) -> list[T]:
    return list(itertools.takewhile(is_recent, reversed(tables)))


def _spent(steps: Spans, marks: Marks, readings: Marks) -> Ints:
    """Returns how far a thread's counter advanced in each step.

    The figure is exact if the counter was marked just before both ends of the step. Otherwise it is
    interpolated from the readings.
    """
    spent = np.zeros(len(steps), np.int64)
    for tid in np.unique(steps.thread).tolist():
        rows = np.flatnonzero(steps.thread == tid)
        own = marks[marks.tid == tid]
        ends = np.stack((steps.start[rows], steps.end[rows] + GRID_NS))
        if len(read := readings[readings.tid == tid]):
            origin = read.time[0]
            spent[rows] = np.diff(np.interp(ends - origin, read.time - origin, read.value), axis=0)
        before, after = np.searchsorted(own.time, ends, "right") - 1
        is_marked = (before >= 0) & (after > before)
        total_us = np.append(0, np.cumsum(np.diff(own.value) % 2**32))
        spent[rows[is_marked]] = (total_us[after[is_marked]] - total_us[before[is_marked]]) * 1000
    return np.clip(spent, 0, np.maximum(steps.duration, 0))
