"""Keeps the freezes of event loops, and the clues to what their threads did in them.

Here `thread` columns are the kernel's ids, and `site` is the number of a clue.
"""

from dataclasses import replace

import numpy as np

from gilmon.blame.causes import Clues
from gilmon.intervals import group, hold_of, longest, rounded, sum_by
from gilmon.model import GRID_NS, Activities, Freezes, Spans
from gilmon.spool import layout, notes
from gilmon.spool.reader import Samples, Spool

FREEZE_BUDGET = 50_000
# These must match how often csrc/sample/loop_sampler.cpp takes a sample.
_INTERVAL_NS = 1_000_000
_SAMPLES_PER_LENGTH = 300


class FreezeLog:
    def __init__(self, spool: Spool, start: int, clues: Clues) -> None:
        self._spool = spool
        self._start = start
        self._clues = clues
        self._notes_read = 0
        self._freezes = Freezes.empty()
        self._seen: list[Freezes] = []

    def _noted(self) -> Freezes:
        """Returns each freeze by its last note, since one that goes on is noted repeatedly."""
        noted = self._spool.notes.of(notes.Freeze)
        clock = self._spool.clock
        if len(noted) != self._notes_read:
            latest = {(note.tid, note.began): note for note in noted}.values()
            began = clock.times([note.began for note in latest])
            late = np.array([min(note.late_ns, 10**17) // GRID_NS * GRID_NS for note in latest])
            freezes = Freezes.of(
                [note.tid for note in latest],
                np.maximum(began - late, self._start),
                clock.times([note.ticks for note in latest]),
                run_queue=late + [min(note.run_queue_ns, 10**17) for note in latest],
            )
            freezes = freezes[freezes.duration > 0]
            self._freezes = freezes[longest(freezes, FREEZE_BUDGET)].by_start()
            self._notes_read = len(noted)
        return self._freezes

    def add(self, samples: Samples, collections: Activities) -> None:
        freezes = self._noted()
        row = hold_of(freezes, Spans(samples.tid, samples.time, samples.time))
        order = np.argsort(row, kind="stable")[np.count_nonzero(row < 0) :]
        samples = samples[order]
        row = row[order]
        if not len(samples):
            return
        clue = self._clues.of_samples(samples, row)
        collection = hold_of(collections, Spans(samples.tid, samples.time, samples.time))
        in_collection = self._clues.adding("generation")
        for index in np.flatnonzero(collection >= 0).tolist():
            clue[index] = in_collection(clue[index], int(collections.kind[collection[index]]))
        counts = samples.kind != layout.CPU_STACK
        seen = np.maximum((samples.time - freezes.start[row]) // _SAMPLES_PER_LENGTH, _INTERVAL_NS)
        held = seen * (samples.signs & layout.RELEASED == 0)
        self._seen.append(totals(replace(freezes[row], site=clue, seen=seen, held=held)[counts]))

    def table(self, until: int) -> Freezes:
        """Returns the freezes so far. Each has a row of no weight for the unknown site."""
        rows = Freezes.join([self._noted(), *self._seen])
        rows = replace(rows, end=np.minimum(rows.end, until))
        return rows[rows.duration > 0]


def totals(rows: Freezes) -> Freezes:
    """Returns one row for each freeze and site."""
    first, same = group(rows.start, rows.thread, rows.site)
    seen, held = (rounded(sum_by(same, column, len(first))) for column in (rows.seen, rows.held))
    return replace(rows[first], seen=seen, held=held)
