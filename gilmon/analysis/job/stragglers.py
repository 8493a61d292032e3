"""Which rank came last in each step, and why.

The last rank to reach a collective is the one that spends the least time in it. That needs no
common clock.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gilmon.analysis import heuristics as guess
from gilmon.analysis.rows import grouped
from gilmon.analysis.summary import RankSummary, Syncs
from gilmon.intervals import by_step
from gilmon.model import Floats

_STALLS = ("gil", "gc")
_CAUSES = (*_STALLS, "data", "cpu")


class Straggler(NamedTuple):
    step: int
    rank: int
    late_ns: float
    cause: str


def without_others_work(ranks: list[RankSummary]) -> list[RankSummary]:
    """Takes gilmon's own work on one rank out of the figures of the ranks that waited for it."""
    longest: Counter[int] = Counter()
    for rank in ranks:
        longest |= rank.steps.own_work

    def adjusted(rank: RankSummary) -> RankSummary:
        left_out: Counter[int] = Counter()
        ways = [replace(syncs, inside=list(syncs.inside)) for syncs in rank.syncs]
        for syncs in ways:
            for row, step in enumerate(syncs.step):
                waited = min(longest[step] - rank.steps.own_work.get(step, 0), syncs.inside[row])
                syncs.inside[row] -= waited
                left_out[step] = max(left_out[step], waited)
        rows = zip(rank.steps.number, rank.steps.duration, strict=True)
        duration = [max(ns - left_out.get(step, 0), 0) for step, ns in rows]
        return replace(rank, steps=replace(rank.steps, duration=duration), syncs=ways)

    return list(map(adjusted, ranks)) if longest else ranks


def late_ending(ranks: list[RankSummary]) -> Straggler | None:
    """Finds validation or a checkpoint on one rank, after the last step. Its `cause` is the
    collective in which the others waited."""
    ranks = [rank for rank in ranks if rank.rank is not None and rank.ending.in_collectives_ns]
    last_steps = {max(rank.steps.number, default=-1) for rank in ranks}
    have_ended_alike = len(last_steps) == 1 and all(rank.has_ended_well for rank in ranks)
    if len({rank.rank for rank in ranks}) < 2 or not have_ended_alike:
        return None
    last, *others = sorted(ranks, key=lambda rank: rank.ending.in_collectives_ns)
    usual_ns = float(np.median([rank.ending.in_collectives_ns for rank in others]))
    collective = others[0].ending.collective or "collectives"
    late_ns = usual_ns - last.ending.in_collectives_ns
    return Straggler(last_steps.pop(), last.rank or 0, late_ns, collective)


def lateness(stragglers: list[Straggler]) -> list[tuple[Straggler, int, float]]:
    """Returns the worst step, the count and the total for each rank and cause, the latest first."""
    rows = [
        (max(some, key=lambda late: late.late_ns), len(some), sum(late.late_ns for late in some))
        for some in grouped(stragglers, lambda late: (late.rank, late.cause))
    ]
    return sorted(rows, key=lambda row: -row[2])


def find_stragglers(ranks: list[RankSummary], name_of_waits: str) -> list[Straggler]:
    ranks = [rank for rank in ranks if rank.rank is not None]
    numbers = [rank.rank or 0 for rank in ranks]
    if len(set(numbers)) < 2:
        return []
    names = [name_of_waits, *_CAUSES[1:], "other"]
    found: dict[int, tuple[int, Straggler]] = {}
    for way, syncs in enumerate(zip(*(rank.syncs for rank in ranks), strict=True)):
        for witnesses, step, last, late_ns, cause in _compare(syncs, ends_late=way > 0):
            # torch's events are the better evidence, unless some ranks' profilers had stopped.
            if witnesses > found.get(step, (0, None))[0]:
                found[step] = (
                    witnesses,
                    Straggler(step, numbers[last], round(late_ns), names[cause]),
                )
    return [found[step][1] for step in sorted(found)]


def _compare(syncs: tuple[Syncs, ...], ends_late: bool) -> list[tuple[int, ...]]:
    """A mark `ends_late`: only once the thread has the GIL again. A stall just before that comes
    after the collective, delays nobody in its own step, and makes the rank late for the next."""
    steps, witnesses = np.unique([step for one in syncs for step in one.step], return_counts=True)
    steps = steps[witnesses >= 2]
    witnesses = witnesses[witnesses >= 2]

    def matrix(column: str) -> Floats:
        return by_step(steps, [(one.step, getattr(one, column)) for one in syncs])

    if not len(steps):
        return []
    last = np.nanargmin(matrix("inside"), axis=0), np.arange(len(steps))

    def beyond_the_others(figures: Floats) -> Floats:
        own = figures[last]
        figures[last] = np.nan
        return own - np.nanmedian(figures, axis=0)  # type: ignore[no-any-return]

    late = -beyond_the_others(matrix("inside"))
    excess = np.stack([beyond_the_others(matrix(cause)) for cause in _CAUSES])
    follows = np.diff(steps, prepend=-2) == 1
    for row, cause in enumerate(_STALLS if ends_late else ()):
        before = np.nan_to_num(np.roll(matrix(cause), 1, axis=1))
        excess[row] += np.maximum(beyond_the_others(before) - np.roll(late, 1), 0) * follows
    is_explained = (excess.max(axis=0) >= guess.EXPLAINING_SHARE * late) & (late > 0)
    causes = np.where(is_explained, excess.argmax(axis=0), len(_CAUSES))
    return list(zip(*(c.tolist() for c in (witnesses, steps, last[0], late, causes)), strict=True))
