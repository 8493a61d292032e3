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
    # These ranks met. The late one is among them, or kept one of them waiting in another group.
    group: tuple[int, ...] = ()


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
    """Returns the worst step, the count and the total for each rank and cause, the latest first. A
    delay that went through several groups counts once."""
    alike = grouped(stragglers, lambda late: (late.step, late.rank))
    once = (max(some, key=lambda late: late.late_ns) for some in alike)
    rows = [
        (max(some, key=lambda late: late.late_ns), len(some), sum(late.late_ns for late in some))
        for some in grouped(once, lambda late: (late.rank, late.cause))
    ]
    return sorted(rows, key=lambda row: -row[2])


def stalls_among(stragglers: list[Straggler]) -> list[Straggler]:
    """Returns those that are far later than the jitter, the latest first, with all who waited."""
    steps = {late.step for late in stragglers}
    usual_ns = np.median([late.late_ns for late in stragglers]) if len(steps) > 2 else 0
    least_ns = max(guess.STALL_OVER_JITTER * usual_ns, guess.LONG_STALL_NS)
    stalls = [
        max(some, key=lambda late: late.late_ns)._replace(
            group=tuple(sorted({rank for late in some for rank in late.group}))
        )
        for some in grouped(
            # Ranks never begin together.
            (s for s in stragglers if s.late_ns >= least_ns and (s.step or s.cause != "other")),
            lambda late: (late.step, late.rank),
        )
    ]
    is_rare = len(stalls) <= max(guess.RARE_STALLS, guess.RARE_STALLS_SHARE * len(steps))
    return sorted(stalls, key=lambda late: -late.late_ns) if is_rare else []


def find_stragglers(ranks: list[RankSummary], name_of_waits: str) -> list[Straggler]:
    ranks = [rank for rank in ranks if rank.rank is not None]
    names = [name_of_waits, *_CAUSES[1:], "other"]
    meetings = ((tuple(group), (r.rank or 0, syncs)) for r in ranks for group, syncs in r.groups)
    if groups := grouped(meetings, lambda meeting: meeting[0]):
        in_groups = (_last_of([member for _, member in some], names, True) for some in groups)
        return _followed_back([late for found in in_groups for _, late in found])
    best: dict[int, tuple[int, Straggler]] = {}
    for way in range(2):
        members = [(rank.rank or 0, rank.syncs[way]) for rank in ranks]
        for witnesses, late in _last_of(members, names, ends_late=way > 0):
            # torch's events are the better evidence, unless some ranks' profilers had stopped.
            if witnesses > best.get(late.step, (0, None))[0]:
                best[late.step] = witnesses, late
    return [best[step][1] for step in sorted(best)]


def _last_of(
    members: list[tuple[int, Syncs]], names: list[str], ends_late: bool
) -> list[tuple[int, Straggler]]:
    group = tuple(sorted({number for number, _ in members}))
    rows = _compare([syncs for _, syncs in members], ends_late) if len(group) > 1 else []
    return [
        (witnesses, Straggler(step, members[last][0], round(late_ns), names[cause], group))
        for witnesses, step, last, late_ns, cause in rows
    ]


def _followed_back(stragglers: list[Straggler]) -> list[Straggler]:
    """A rank that came late from a wait in another group only passed that delay on. It may have
    waited at the end of the step before."""
    of_step = {some[0].step: some for some in grouped(stragglers, lambda late: late.step)}

    def origin(late: Straggler) -> Straggler:
        passed = {late.group}
        while earlier := [
            other
            for step in (late.step, late.step - 1)
            for other in of_step.get(step, ())
            if late.cause == "other" and other.group not in passed
            if late.rank in other.group and other.rank != late.rank
            if other.late_ns >= guess.EXPLAINING_SHARE * late.late_ns
        ]:
            late = min(earlier, key=lambda other: abs(other.late_ns - late.late_ns))
            passed.add(late.group)
        return late

    traced = ((late, origin(late)) for late in sorted(stragglers))
    return [late._replace(rank=first.rank, cause=first.cause) for late, first in traced]


def _compare(syncs: list[Syncs], ends_late: bool) -> list[tuple[int, ...]]:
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
