"""Replaces brief holds and waits by their totals, so that a trace has a bounded size.

Tables that have been folded can be folded again, more coarsely. Here `thread` columns are the
kernel's ids.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TypeVar

import numpy as np

from gilmon.blame.attribution import condensed
from gilmon.intervals import (
    containing,
    contended_parts,
    edges,
    expand,
    group,
    hold_of,
    max_by,
    min_by,
    rounded,
    run_starts,
    sum_by,
    union,
)
from gilmon.model import (
    Blame,
    FoldedBlame,
    FoldedWaits,
    Holds,
    Ints,
    Mask,
    Spans,
    Waits,
    lasts_one_interval,
)

# A longer hold is not joined to its neighbours until it has been blamed.
_BRIEF_HOLD_NS = 100_000
# With many waiters, the pairs of a wait and a hold far outnumber both.
_PAIRS_AT_ONCE = 1 << 18
# This many waits on each side of the start or end of a torch event stay whole. One would do if the
# two clocks agreed.
_WAITS_NEAR_AN_EDGE = 2
F = TypeVar("F", FoldedWaits, FoldedBlame)


@dataclass(frozen=True)
class Tables:
    """Holds some of the tables of a `Process`. All but the last two are in order of start."""

    holds: Holds = field(default_factory=Holds.empty)
    waits: Waits = field(default_factory=Waits.empty)
    blame: Blame = field(default_factory=Blame.empty)
    folded_waits: FoldedWaits = field(default_factory=FoldedWaits.empty)
    folded_blame: FoldedBlame = field(default_factory=FoldedBlame.empty)

    @classmethod
    def join(cls, parts: Sequence["Tables"]) -> "Tables":
        """Joins the tables of successive batches. Only a wait can begin before its batch does."""
        columns = zip(*(vars(part).values() for part in (cls(), *parts)), strict=True)
        joined = cls(*(type(tables[0]).join(tables) for tables in columns))
        return replace(joined, waits=joined.waits.by_start())

    @property
    def size(self) -> int:
        """Returns the size in slices. A row of blame takes a fraction of a slice's bytes."""
        slices = len(self.holds) + len(self.waits) + len(self.folded_waits)
        return slices + (len(self.blame) + len(self.folded_blame)) // 4


@dataclass(frozen=True)
class Coarseness:
    """Contended holds and waits of at least these lengths stay whole. Folded rows begin afresh at
    each multiple of `bucket_ns`."""

    hold_ns: int = 0
    wait_ns: int = 0
    bucket_ns: int = 1 << 20


@dataclass(frozen=True)
class FoldConstraints:
    """Holds the times that folding must not blur, because the analysis depends on them."""

    # No row may lie partly in one of these. They are the profiler's own work, which the analysis
    # leaves out, the gaps in the recording, and the instants at which a thread's id is reused. They
    # are disjoint and in order.
    separators: Spans
    # A wait cannot be folded if it has not ended, or if it began by `complete_from`, since the
    # holds during it are then not all in the tables.
    open_waits: Spans
    complete_from: int
    # The waits of the `trainers` begin new rows at these edges of steps and their phases.
    training_edges: Ints
    trainers: list[int]
    # This says, by thread, when torch's events began and ended. The thread's waits begin new rows
    # there too, and the nearest stay whole, because a wait is charged to the op that it follows.
    torch_edges: dict[int, Ints]
    switch_interval_ns: int


def with_runs_joined(holds: Holds, waits: Spans, cuts: Ints, coarseness: Coarseness) -> Holds:
    """Joins successive brief holds of one thread into one row, if none of `cuts` lies among them.

    This is the cheap first step of folding, and comes before any blame.
    """
    whole = holds.held >= _BRIEF_HOLD_NS
    if coarseness.hold_ns < _BRIEF_HOLD_NS:
        candidates = np.flatnonzero(holds.held >= coarseness.hold_ns)
        whole[candidates[contended_parts(holds[candidates], waits)[1]]] = True
    opens = _period_starts(holds, whole, cuts, coarseness) | run_starts(holds.thread)
    first = np.flatnonzero(opens)
    if len(first) == len(holds):
        return holds
    last = np.append(first[1:], len(holds)) - 1
    held = np.diff(np.cumsum(holds.held)[last], prepend=0)
    return Holds(holds.thread[first], holds.start[first], holds.end[last], held, last - first + 1)


def _period_starts(holds: Holds, whole: Mask, cuts: Ints, coarseness: Coarseness) -> Mask:
    """Marks the first hold of each period in which holds may be folded.

    A hold that stays `whole`, or in which there is a cut, has a period to itself.
    """
    opens = np.append(run_starts(holds.start // coarseness.bucket_ns) | whole, True)
    opens[1:] |= whole
    following = np.searchsorted(holds.start, cuts)
    opens[following] = True
    opens[following[np.append(0, holds.end)[following] > cuts] - 1] = True
    return opens[:-1]


def fold(tables: Tables, coarseness: Coarseness, constraints: FoldConstraints) -> Tables:
    return _with_holds_folded(
        _with_waits_folded(tables, coarseness, constraints), coarseness, constraints
    )


def _with_holds_folded(
    tables: Tables, coarseness: Coarseness, constraints: FoldConstraints
) -> Tables:
    holds = tables.holds
    blame = tables.blame
    if not len(holds):
        return tables
    waits = Spans.join([tables.waits, constraints.open_waits])
    cuts = edges(waits, constraints.separators)
    long = np.flatnonzero((holds.held >= coarseness.hold_ns) & (holds.count == 1))
    in_long = containing(holds[long], blame.start)
    whole = np.zeros(len(holds), bool)
    whole[long[in_long[in_long >= 0]]] = True

    first, same = group(np.cumsum(_period_starts(holds, whole, cuts, coarseness)), holds.thread)
    folded = Holds(
        holds.thread[first],
        holds.start[first],
        max_by(same, holds.end, len(first)),
        *(rounded(sum_by(same, column, len(first))) for column in (holds.held, holds.count)),
    )
    # Folded waits have their own blame, so a piece is needed only for a whole wait or hold.
    is_needed = np.zeros(len(folded), bool)
    is_needed[contended_parts(folded, waits)[1]] = is_needed[same[whole]] = True
    order = np.flatnonzero(is_needed)
    needed = folded[order[np.argsort(folded.start[order], kind="stable")]]
    blame = blame[containing(union(needed), blame.start) >= 0]
    hold = hold_of(needed, blame)
    blame = condensed(blame[hold >= 0], hold[hold >= 0], cuts)
    return replace(tables, holds=folded.by_start(), blame=blame.by_start())


def _with_waits_folded(
    tables: Tables, coarseness: Coarseness, constraints: FoldConstraints
) -> Tables:
    if not coarseness.wait_ns:
        return tables
    waits = tables.waits
    separator_edges = edges(constraints.separators)
    is_brief = (waits.duration < coarseness.wait_ns) & (waits.start > constraints.complete_from)
    is_brief &= np.searchsorted(separator_edges, waits.start, "right") >= np.searchsorted(
        separator_edges, waits.end
    )
    is_brief &= ~_near_edges(waits, constraints.torch_edges)
    brief = waits[is_brief]

    # Each thread's time is cut into stretches, and each stretch gets the totals of its waits.
    old_waits = tables.folded_waits
    old_blame = tables.folded_blame
    spans = Spans.join([brief, old_waits, old_blame])
    phase = np.zeros(len(spans), np.int64)
    trains = np.isin(spans.thread, constraints.trainers)
    phase[trains] = np.searchsorted(constraints.training_edges, spans.start[trains])
    for tid, times in constraints.torch_edges.items():
        phase[spans.thread == tid] += np.searchsorted(times, spans.start[spans.thread == tid])
    period = (
        spans.start // coarseness.bucket_ns
        + np.searchsorted(separator_edges, spans.start, "right")
        + phase
    )
    first, stretch = group(period, spans.thread)
    start = min_by(stretch, spans.start, len(first))
    stretches = Spans(spans.thread[first], start, max_by(stretch, spans.end, len(first)))
    of_brief, of_waits, of_blame = np.split(stretch, np.cumsum([len(brief), len(old_waits)]))

    of_one_interval = lasts_one_interval(brief, constraints.switch_interval_ns)
    caused, kept = _blame_for(brief, of_brief, of_one_interval, tables)
    duration = brief.duration
    new = FoldedWaits.of(of_brief, 0, 0, brief.site, 1, duration, duration, kept, of_one_interval)
    folded_waits = totals([new, replace(old_waits, thread=of_waits)])
    folded_blame = totals([*caused, replace(old_blame, thread=of_blame)])
    return replace(
        tables,
        waits=waits[~is_brief],
        folded_waits=replace(folded_waits, **vars(stretches[folded_waits.thread])),
        folded_blame=replace(folded_blame, **vars(stretches[folded_blame.thread])),
    )


def _near_edges(waits: Waits, torch_edges: dict[int, Ints]) -> Mask:
    is_near = np.zeros(len(waits), bool)
    for tid, times in torch_edges.items():
        if len(own := np.flatnonzero(waits.thread == tid)):
            first, last = np.searchsorted(times, waits.start[own[[0, -1]]])
            following = np.searchsorted(waits.start[own], times[max(first - 1, 0) : last + 1])
            for offset in range(-_WAITS_NEAR_AN_EDGE, _WAITS_NEAR_AN_EDGE):
                is_near[own[np.clip(following + offset, 0, len(own) - 1)]] = True
    return is_near


def _blame_for(
    waits: Waits, stretch: Ints, of_one_interval: Mask, tables: Tables
) -> tuple[list[FoldedBlame], Ints]:
    """Returns who held the GIL during these waits, and for how long it was held during each.

    The `thread` column of the blame has each wait's stretch.
    """
    blame = tables.blame
    kept = np.zeros(len(waits), np.int64)
    if not len(waits) or not len(blame):
        return [], kept
    # The pieces of a row of holds share its count.
    hold = hold_of(tables.holds, blame)
    share = blame.held / np.maximum(sum_by(hold, blame.held, 0)[hold], 1)
    count = tables.holds.count[hold] * share
    culprit_rows, culprit = group(blame.thread, blame.site)
    # Only a piece of a whole hold can begin before a wait and end in it.
    first = np.searchsorted(blame.start, waits.start)
    first -= np.append(0, blame.end)[first] > waits.start
    counts = np.searchsorted(blame.start, waits.end) - first
    bounds = np.flatnonzero(run_starts(np.cumsum(counts) // _PAIRS_AT_ONCE)).tolist()
    found: list[FoldedBlame] = []
    for low, high in itertools.pairwise([*bounds, len(waits)]):
        wait, piece = expand(first[low:high], counts[low:high])
        since = waits.start[low:high][wait]
        caused = blame.held[piece] - np.maximum(since - blame.start[piece], 0)
        kept[low:high] = sum_by(wait, caused, high - low)
        rows, same = group(stretch[low:high][wait], culprit[piece])
        is_new = run_starts(wait, same)
        sums = (caused, count[piece], is_new, is_new & of_one_interval[low:high][wait])
        total, sat_through, waited, one_interval_waits = (sum_by(same, c, len(rows)) for c in sums)
        by = culprit_rows[culprit[piece[rows]]]
        found.append(
            FoldedBlame.of(
                thread=stretch[low:high][wait[rows]],
                holder=blame.thread[by],
                site=blame.site[by],
                caused=total,
                holds=rounded(sat_through),
                longest=max_by(same, caused / np.maximum(count[piece], 1), len(rows)),
                waits=waited,
                waits_of_one_interval=one_interval_waits,
            )
        )
        if sum(map(len, found[1:])) > max(len(found[0]), _PAIRS_AT_ONCE):
            found = [totals(found)]
    return found, kept


def totals(parts: Sequence[F]) -> F:
    """Adds up the rows that differ only in their figures."""
    table = type(parts[0]).join(parts)
    keys = {"thread", "start", "end", "site", "holder"}
    names = [column.name for column in fields(table)]
    first, same = group(*(vars(table)[name] for name in names if name in keys - {"end"}))
    figures = {
        name: max_by(same, column, len(first))
        if name.startswith("longest")
        else rounded(sum_by(same, column, len(first)))
        for name, column in vars(table).items()
        if name not in keys
    }
    return replace(table[first], **figures)
