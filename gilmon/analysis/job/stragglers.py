"""Which rank came last in each step, and why.

The last rank to reach a collective is the one that spends the least time in it. That needs no
common clock.
"""

from dataclasses import dataclass

import numpy as np

from gilmon.analysis.summary import RankSummary, Syncs
from gilmon.model import Floats, Ints

_STALLS = ("gil", "gc")
_CAUSES = (*_STALLS, "data", "cpu")
# A cause is named if what the rank lost to it, beyond what the others did, is this much of the
# delay.
_EXPLAINS = 0.4


@dataclass(slots=True)
class Straggler:
    step: int
    rank: int
    late_ns: int
    cause: str


@dataclass
class LateEnding:
    """Validation or a checkpoint on one rank, after the last step."""

    rank: int
    late_ns: float
    collective: str


def late_ending(ranks: list[RankSummary]) -> LateEnding | None:
    ranks = [rank for rank in ranks if rank.rank is not None and rank.ending.in_collectives_ns]
    if len({rank.rank for rank in ranks}) < 2 or not all(rank.has_ended_well for rank in ranks):
        return None
    if len({max(rank.steps.number, default=-1) for rank in ranks}) > 1:
        return None
    last, *others = sorted(ranks, key=lambda rank: rank.ending.in_collectives_ns)
    usual_ns = float(np.median([rank.ending.in_collectives_ns for rank in others]))
    late_ns = usual_ns - last.ending.in_collectives_ns
    return LateEnding(last.rank or 0, late_ns, others[0].ending.collective or "collectives")


def step_matrix(steps: Ints, rows: list[tuple[list[int], list[int]]]) -> Floats:
    """One row for each (step numbers, values), one column for each of `steps`; NaN where absent."""
    matrix = np.full((len(rows), len(steps)), np.nan)
    for row, (numbers, values) in zip(matrix, rows, strict=True):
        wanted = np.isin(numbers, steps)
        row[np.searchsorted(steps, numbers)[wanted]] = np.array(values)[wanted]
    return matrix


def find_stragglers(ranks: list[RankSummary]) -> list[Straggler]:
    ranks = [rank for rank in ranks if rank.rank is not None]
    numbers = [rank.rank or 0 for rank in ranks]
    found: dict[int, tuple[int, Straggler]] = {}
    by_torch, by_marks = [rank.torch_syncs for rank in ranks], [rank.own_syncs for rank in ranks]
    for ways in (by_torch, by_marks):
        for witnesses, straggler in _compare(numbers, ways, ends_late=ways is by_marks):
            # torch's events are the better evidence, unless some ranks' profilers had stopped.
            if witnesses > found.get(straggler.step, (0, None))[0]:
                found[straggler.step] = witnesses, straggler
    return [found[step][1] for step in sorted(found)]


def _compare(
    numbers: list[int], syncs: list[Syncs], ends_late: bool
) -> list[tuple[int, Straggler]]:
    """A mark `ends_late`: only once the thread has the GIL again. A stall just before that comes
    after the collective, delays nobody in its own step, and makes the rank late for the next."""
    if len(set(numbers)) < 2:
        return []
    steps = np.unique(np.concatenate([np.array(one.step, np.int64) for one in syncs]))
    inside = step_matrix(steps, [(one.step, one.inside) for one in syncs])
    witnesses = np.isfinite(inside).sum(axis=0)
    shared = witnesses >= 2
    steps, inside, witnesses = steps[shared], inside[:, shared], witnesses[shared]
    if not len(steps):
        return []
    last, columns = np.nanargmin(inside, axis=0), np.arange(len(steps))

    def beyond_the_others(matrix: Floats) -> Floats:
        own = matrix[last, columns]
        matrix[last, columns] = np.nan
        return own - np.nanmedian(matrix, axis=0)  # type: ignore[no-any-return]

    late = -beyond_the_others(inside)

    def excess_of(cause: str) -> Floats:
        matrix = step_matrix(steps, [(one.step, getattr(one, cause)) for one in syncs])
        if not ends_late or cause not in _STALLS:
            return beyond_the_others(matrix)
        before = np.nan_to_num(np.roll(matrix, 1, axis=1))
        unspent = np.maximum(beyond_the_others(before) - np.roll(late, 1), 0)
        follows = np.diff(steps, prepend=-2) == 1
        return beyond_the_others(matrix) + unspent * follows  # type: ignore[no-any-return]

    excess = np.stack(list(map(excess_of, _CAUSES)))
    explained = (excess.max(axis=0) >= _EXPLAINS * late) & (late > 0)
    causes = np.where(explained, np.array(_CAUSES)[excess.argmax(axis=0)], "other")
    rows = zip(*(a.tolist() for a in (witnesses, steps, last, late, causes)), strict=True)
    return [
        (seen, Straggler(step, numbers[row], round(ns), why)) for seen, step, row, ns, why in rows
    ]
