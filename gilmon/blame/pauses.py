"""Blames the pauses of a free-threaded interpreter, a batch at a time.

Several threads can be in the way of several others at once, so there is no single holder to charge.
Each piece of a pause therefore becomes a stretch of folded waits, which carries its own blame.

Here `thread` and `holder` columns are the kernel's ids. A wait's `site` is the number of its stack
and manner, and a culprit's is that of a clue.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import get_args

import numpy as np

from gilmon.blame.attribution import Attribution, Evidence
from gilmon.blame.causes import Clues
from gilmon.blame.folding import totals
from gilmon.blame.pause_pieces import Pieces, pieces_of, with_laggards
from gilmon.intervals import (
    EndToEnd,
    edges,
    group,
    intersect,
    max_by,
    min_by,
    rounded,
    run_starts,
    sum_by,
    union,
)
from gilmon.model import Blame, Floats, FoldedBlame, FoldedWaits, Ints, S, Spans
from gilmon.sites import Manner, Role
from gilmon.spool.layout import PauseKind
from gilmon.spool.reader import PauseRecords, Samples

# With more rows than this, all but the longest pauses are folded together.
PAUSE_BUDGET = 100_000
MANNERS: tuple[Manner, ...] = get_args(Manner)
_SPINNING = MANNERS.index("spinning")
_ROLES: dict[int, Role] = {
    PauseKind.STOPPED: "requester",
    PauseKind.AWAITS_LAGGARDS: "laggard",
    PauseKind.AWAITS_LOCK: "owner",
}
# A pause is sighted ten times a second. If its sightings stop for this long, its end was lost to a
# full buffer.
_OUTLASTS_SIGHTING_NS = 500_000_000
# A pause that the sampler has not seen began no longer ago than this.
_UNSEEN_NS = 1_000_000_000
# A yield takes at most this long if no other thread wants the core.
_LONGEST_YIELD_NS = 10_000
_MOST_SAMPLES_KEPT = 200_000
_FIRST_BUCKET_NS = 1 << 22

PauseTables = tuple[FoldedWaits, FoldedBlame]
ExactEvidence = dict[str, Evidence]


class PauseLog:
    def __init__(self, start: int, clues: Clues) -> None:
        self._start = start
        self._clues = clues
        self._attribution = Attribution(clues, is_sampled=False)
        # These four keep the evidence about pauses that have not ended.
        self._sightings = PauseRecords.empty()
        self._samples = Samples.empty()
        self._lags = Pieces.empty()
        self._collections = Evidence.empty()
        # This has, by thread, the `identity` of its last pause that is over.
        self._last_ended: dict[int, int] = {}
        self._tables: list[PauseTables] = []
        self._size_limit = PAUSE_BUDGET
        self._bucket_ns = _FIRST_BUCKET_NS

    def note(self, samples: Samples, collections: Evidence) -> None:
        self._samples = Samples.join([self._samples, samples])
        self._collections = Evidence.join([self._collections, collections])

    def add(
        self,
        records: PauseRecords,
        until: int,
        exact: ExactEvidence,
        training_edges: Callable[[], Ints],
    ) -> Spans:
        """Returns the pauses that these records end. `exact` has the forks and the collection that
        is under way. No folded row may reach across one of the `training_edges`."""
        records = replace(records, began=np.maximum(records.began, self._start))
        is_over = (records.is_sighting == 0) | (records.kind == PauseKind.NONE)
        over = records[is_over]
        ended = over[(over.kind != PauseKind.NONE) & (over.time > over.began)]
        sightings = PauseRecords.join([self._sightings, records[~is_over]])
        if len(ended):
            tables, self._lags = self._explained(ended, sightings, exact, self._attribution)
            self._tables.append(tables)
            if sum(len(waits) + len(blame) for waits, blame in self._tables) > self._size_limit:
                self._fold(training_edges())
        self._last_ended.update(zip(over.tid.tolist(), over.identity.tolist(), strict=True))
        last = np.array([self._last_ended.get(tid, 0) for tid in sightings.tid.tolist()], np.int64)
        self._sightings = sightings[sightings.identity > last]

        since = int(self._sightings.began.min(initial=until - _UNSEEN_NS))
        self._samples = self._samples[self._samples.time >= since][-_MOST_SAMPLES_KEPT:]
        self._lags = self._lags[self._lags.end > since]
        self._collections = self._collections[self._collections.end > since]
        return Spans(ended.tid, ended.began, ended.time)

    def tables(self, until: int, exact: ExactEvidence, clues: Clues) -> PauseTables:
        """Returns the tables as if every open pause ended at `until`.

        `clues` must be a copy, because the evidence about the open pauses is added to it.
        """
        sightings = self._sightings[np.lexsort((self._sightings.time, self._sightings.tid))]
        still = sightings[np.roll(run_starts(sightings.tid), -1)]
        end = np.minimum(still.time + _OUTLASTS_SIGHTING_NS, until)
        still = PauseRecords.of(
            end, still.began, still.identity, end - still.began, tid=still.tid, kind=still.kind
        )
        parts = list(self._tables)
        if len(still := still[still.spent > 0]):
            parts.append(self._explained(still, sightings, exact, self._attribution.copy(clues))[0])
        return FoldedWaits.join([w for w, _ in parts]), FoldedBlame.join([b for _, b in parts])

    def _explained(
        self,
        pauses: PauseRecords,
        sightings: PauseRecords,
        exact: ExactEvidence,
        attribution: Attribution,
    ) -> tuple[PauseTables, Pieces]:
        """Returns the waits and the blame of these pauses, and the waits for laggards so far."""
        both = PauseRecords.join([pauses, sightings])
        first, same = group(both.tid, both.identity)
        pause = first[same[len(pauses) :]]
        sightings = sightings[pause < len(pauses)]
        pause = pause[pause < len(pauses)]
        pieces = pieces_of(pauses, sightings, pause)
        lags = pieces[pieces.kind == PauseKind.AWAITS_LAGGARDS]
        lags = Pieces.join([self._lags, lags])
        pieces = with_laggards(pieces, lags)

        density = _density(pauses)
        # From the wake on, the thread only waits to be run.
        woken = (pauses.time - pauses.lag)[pieces.pause]
        caused = replace(pieces, end=np.clip(woken, pieces.start, pieces.end))
        collections = Evidence.join([self._collections, exact["generation"]])
        piece, clue, length = self._clues_of(
            caused, exact | {"generation": collections}, attribution
        )
        blame = self._blame(pieces, piece, clue, rounded(length * density[pieces.pause[piece]]))

        stack = np.zeros(len(pauses), np.int64)
        stack[pause[sightings.stack != 0]] = sightings.stack[sightings.stack != 0]
        kept = rounded(sum_by(pieces.pause[piece], length, len(pauses)) * density)
        # A thread that yields on busy cores waits for one of those, long after the lock is free.
        for_a_core = np.maximum(pauses.spun - pauses.yields * _LONGEST_YIELD_NS, 0) * (kept == 0)
        pauses = replace(pauses, spent=pauses.spent - for_a_core, spun=pauses.spun - for_a_core)
        return (_waits(pauses, pieces, stack, kept), blame), lags

    def _clues_of(
        self, pieces: Pieces, exact: ExactEvidence, attribution: Attribution
    ) -> tuple[Ints, Ints, Ints]:
        """Returns rows of a piece, a clue to what its culprit was doing, and for how long."""
        rows = np.flatnonzero((pieces.culprit != 0) & (pieces.duration > 0))
        tids = np.unique(pieces.culprit[rows])
        known = pieces[rows]
        spans = Spans(np.searchsorted(tids, known.culprit), known.start, known.end)
        # With the culprits' times end to end, one thread is in the way at a time, as with a GIL.
        layout = EndToEnd(spans, len(tids))

        def moved(table: S) -> S:
            table = table[np.isin(table.thread, tids)]
            table = layout.moved(replace(table, thread=np.searchsorted(tids, table.thread)))
            return replace(table, thread=tids[table.thread])

        spans = layout.moved(spans)
        held = union(spans)
        by_start = spans.by_start()
        owner = tids[by_start.thread[np.searchsorted(by_start.start, held.start)]]
        parts = Blame.of(owner, held.start, held.end, held.duration)
        time = self._samples.time
        instants = moved(Evidence(self._samples.tid, time, time + 1, np.arange(len(time))))
        instants = instants[instants.duration > 0].by_start()
        samples = replace(self._samples[instants.fact], time=instants.start)
        evidence = {name: moved(table) for name, table in exact.items()}
        blame = attribution.blame(parts, samples, evidence, edges(spans))
        shared, span, part = intersect(spans, blame)
        return rows[span], blame.site[part], shared.duration

    def _blame(self, pieces: Pieces, piece: Ints, clue: Ints, caused: Ints) -> FoldedBlame:
        piece, clue, caused = (column[caused > 0] for column in (piece, clue, caused))
        first, same = group(clue, pieces.kind[piece])
        pairs = list(zip(clue[first].tolist(), pieces.kind[piece[first]].tolist(), strict=True))
        site = np.array([self._clues.in_role(c, _ROLES[kind]) for c, kind in pairs], np.int64)[same]
        # One call has several clues, by where in it the samples fell.
        stack = np.array([self._clues.stack_of(c) for c, _ in pairs], np.int64)[same]
        first, call = group(piece, stack)
        is_first = np.isin(np.arange(len(piece)), first)
        longest = rounded(sum_by(call, caused, len(first)))[call]
        own = pieces[piece]
        rows = FoldedBlame.of(
            own.thread, own.start, own.end, own.culprit, site, caused, is_first, longest, is_first
        )
        return totals([rows])

    def _fold(self, training_edges: Ints) -> None:
        waits = FoldedWaits.join([some for some, _ in self._tables])
        blame = FoldedBlame.join([some for _, some in self._tables])
        recorded_ns = int(waits.end.max()) - self._start
        while True:
            waits, blame = _folded(waits, blame, training_edges, self._bucket_ns)
            size = len(waits) + len(blame)
            if size <= PAUSE_BUDGET // 2 or self._bucket_ns > recorded_ns:
                break
            self._bucket_ns *= 2
        self._tables = [(waits, blame)]
        self._size_limit = max(PAUSE_BUDGET, 2 * size)


def _density(pauses: PauseRecords) -> Floats:
    return np.minimum(pauses.spent / (pauses.time - pauses.began), 1)


def _waits(pauses: PauseRecords, pieces: Pieces, stack: Ints, kept: Ints) -> FoldedWaits:
    """Splits each piece into its spinning and the rest, since a thread spins before it parks."""
    own = pauses[pieces.pause]
    density = _density(own)
    before, after = (rounded((time - own.began) * density) for time in (pieces.start, pieces.end))
    spun = np.clip(own.spun, before, after) - before
    manner = own.kind - PauseKind.STOPPED  # The other manners are in the order of the kinds.
    is_first = run_starts(pieces.pause)
    site = stack[pieces.pause] * len(MANNERS)
    longest = np.minimum(own.spent, own.time - own.began), kept[pieces.pause]
    stretch = pieces.thread, pieces.start, pieces.end
    rows = FoldedWaits.join(
        [
            FoldedWaits.of(*stretch, site + _SPINNING, is_first & (spun > 0), spun, *longest),
            FoldedWaits.of(
                *stretch, site + manner, is_first & (spun == 0), after - before - spun, *longest
            ),
        ]
    )
    return rows[rows.waited > 0]


def _folded(
    waits: FoldedWaits, blame: FoldedBlame, training_edges: Ints, bucket_ns: int
) -> PauseTables:
    """Folds each run of a thread's brief pauses into one stretch."""
    both = Spans.join([waits, blame])
    first, stretch = group(both.thread, both.start)
    stretches = both[first]
    length = max_by(stretch[: len(waits)], np.minimum(waits.longest, waits.waited), len(first))
    is_whole = np.zeros(len(first), bool)
    is_whole[np.argsort(-length, kind="stable")[: PAUSE_BUDGET // 20]] = True
    period = stretches.start // bucket_ns + np.searchsorted(
        training_edges, stretches.start, "right"
    )
    opens = run_starts(stretches.thread, period) | is_whole | np.roll(is_whole, 1)
    run = (np.cumsum(opens) - 1)[stretch]
    count = int(opens.sum())
    start, end = min_by(run, both.start, count)[run], max_by(run, both.end, count)[run]
    split = len(waits)
    return (
        totals([replace(waits, start=start[:split], end=end[:split])]),
        totals([replace(blame, start=start[split:], end=end[split:])]),
    )
