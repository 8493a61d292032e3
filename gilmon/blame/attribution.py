"""Spreads the evidence over the contended holds: which clue stands for which stretch of time.

Until the engine resolves them, the `site` columns hold the numbers of clues.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gilmon.blame.causes import Clues
from gilmon.intervals import (
    FOREVER,
    containing,
    gaps,
    group,
    intersect,
    max_by,
    min_by,
    rounded,
    run_starts,
    sum_by,
)
from gilmon.model import GRID_NS, Blame, Ints, Spans, Waits
from gilmon.spool import layout
from gilmon.spool.reader import Samples

# A sample stands for at most this much contended time on either side of it: a few sampling
# intervals. What lies further from every sample is unknown, unless those at both ends agree.
_REACH_NS = 1_500_000
# From outside the process, samples are rarer, and a hold is itself only the time that they stand
# for.
_OUTSIDE_REACH_NS = 15_000_000
# Holds contended for less than this can fall between two samples.
_BRIEF_NS = 600_000
_UNCOVERED = -1
# A waiter's sample carries the time at which its wait began, which the grid may have put off.
WAIT_SAMPLE_SLACK_NS = 4 * GRID_NS


@dataclass(frozen=True)
class Evidence(Spans):
    """Holds a fact for each of some stretches of time. The stretches of one thread are disjoint."""

    fact: Ints


class Attribution:
    def __init__(self, clues: Clues, is_sampled: bool) -> None:
        self._clues = clues
        self._is_sampled = is_sampled
        # For each thread's last sample in a brief hold, this has the time spent in brief holds
        # since then, and the sample's clue.
        self._last_brief: dict[int, tuple[int, int]] = {}

    def copy(self, clues: Clues) -> "Attribution":
        other = Attribution(clues, self._is_sampled)
        other._last_brief = dict(self._last_brief)
        return other

    def blame(
        self, parts: Blame, samples: Samples, exact: dict[str, Evidence], boundaries: Ints
    ) -> Blame:
        """Cuts the contended parts of holds, which are disjoint, into pieces with a clue each.

        `exact` has evidence other than samples, by the field of the clue that it fills.
        `boundaries` are the times at which the set of waiters changes.
        """
        if not len(parts):
            return parts
        hold = containing(parts, samples.time)
        is_own = (hold >= 0) & (parts.thread[hold] == samples.tid)
        samples = samples[is_own]
        hold = hold[is_own]
        clue = self._clues.of_samples(samples, hold)
        python = samples.kind != layout.CPU_STACK
        samples = samples[python]
        hold = hold[python]
        clue = clue[python]
        parts = replace(parts, site=self._between_samples(parts, samples.time, hold, clue))

        # Under heavy contention few holds have any evidence of their own, and only those are cut.
        has_evidence = np.zeros(len(parts), bool)
        has_evidence[hold] = True
        covers = {}
        for name, evidence in exact.items():
            inside, _, rows = intersect(evidence, parts)
            is_own = inside.thread == parts.thread[rows]
            covers[name] = inside[is_own].by_start()
            has_evidence[rows[is_own]] = True
        pieces = detailed = parts[has_evidence]
        reach = _OUTSIDE_REACH_NS if self._is_sampled else _REACH_NS
        around = _around_samples(parts, samples, hold, clue, reach)
        pieces = _overlay(pieces, around, lambda _, new: new)
        for name, cover in covers.items():
            pieces = _overlay(pieces, cover, self._clues.adding(name))
        pieces = condensed(pieces, containing(detailed, pieces.start), boundaries)
        return Blame.join([parts[~has_evidence], pieces]).by_start()

    def _between_samples(self, parts: Blame, time: Ints, hold: Ints, clue: Ints) -> Ints:
        """Gives a brief hold without a sample the clue of the nearest sample in another brief hold.

        Nearness is measured on a clock of the thread's own that runs only during such holds, so
        each sample stands for the time that a sample always stands for, however that time is
        chopped up.
        """
        result = np.zeros(len(parts), np.int64)
        is_run = parts.held < parts.duration
        is_brief = is_run | (parts.held < _BRIEF_NS)
        rows = np.flatnonzero(is_brief)
        rows = rows[np.argsort(parts.thread[rows], kind="stable")]
        length = parts.held[rows]
        is_first = run_starts(parts.thread[rows])
        # The threads' clocks lie one after another, out of one another's reach.
        ends = np.cumsum(length + is_first * (3 * _REACH_NS))
        position = np.zeros(len(parts), np.int64)
        position[rows] = ends - length
        tids = parts.thread[rows[is_first]].tolist()
        clocks = dict(zip(tids, position[rows[is_first]].tolist(), strict=True))

        earlier = [(tid, *self._last_brief.pop(tid)) for tid in tids if tid in self._last_brief]
        time, hold, clue = (column[is_brief[hold]] for column in (time, hold, clue))
        donors = Evidence.join(
            [
                Evidence.of(
                    [tid for tid, _, _ in earlier],
                    [clocks[tid] - since for tid, since, _ in earlier],
                    fact=[fact for _, _, fact in earlier],
                ),
                Evidence.of(
                    parts.thread[hold], position[hold] + time - parts.start[hold], fact=clue
                ),
            ]
        ).by_start()
        if not len(donors):
            return result
        wanted = ends - length + length // 2
        nearest = np.searchsorted((donors.start[:-1] + donors.start[1:]) // 2, wanted)
        result[rows] = donors.fact[nearest] * (abs(donors.start[nearest] - wanted) <= _REACH_NS)

        last = donors[np.roll(run_starts(donors.thread), -1)]
        since = ends[np.roll(is_first, -1)][np.searchsorted(tids, last.thread)] - last.start
        for tid, elapsed, fact in np.stack((last.thread, since, last.fact), axis=1).tolist():
            if elapsed <= _REACH_NS:
                self._last_brief[tid] = elapsed, fact
        return result


def _around_samples(
    parts: Blame, samples: Samples, hold: Ints, clue: Ints, least_reach: int
) -> Evidence:
    time = samples.time
    first = run_starts(hold)
    agrees_with_previous = ~run_starts(hold, samples.stack)
    middle = time - np.diff(time, prepend=time[:1]) // 2
    start = np.where(first, parts.start[hold], middle)
    end = np.where(np.roll(first, -1), parts.end[hold], np.roll(middle, -1))
    # The sampler slows down in a very long hold.
    reach = np.maximum(least_reach, (time - parts.start[hold]) // 100)
    start = np.where(agrees_with_previous, start, np.maximum(start, time - reach))
    end = np.where(np.roll(agrees_with_previous, -1), end, np.minimum(end, time + reach))
    return Evidence(samples.tid, start, end, clue)


def _overlay(blame: Blame, cover: Evidence, combine: Callable[[int, int], int]) -> Blame:
    """Changes the clue to combine(clue, fact) wherever the sorted `cover` overlaps `blame`."""
    cover = cover[cover.duration > 0]
    if not len(cover):
        return blame
    rest = gaps(cover)
    windows = Evidence.join([cover, Evidence.of(0, rest.start, rest.end, _UNCOVERED)]).by_start()
    pieces, window = _cut(blame, windows)[::2]
    facts = windows.fact[window]
    first, pair = group(pieces.site, facts)
    clues = [
        old if fact == _UNCOVERED else combine(old, fact)
        for old, fact in zip(pieces.site[first].tolist(), facts[first].tolist(), strict=True)
    ]
    return replace(pieces, site=np.array(clues, np.int64)[pair])


def _cut(blame: Blame, windows: Spans) -> tuple[Blame, Ints, Ints]:
    """Does what `intersect` does, and shares out the time held so that rounding loses none."""
    pieces, rows, window = intersect(blame, windows)
    origin = blame.start[rows]
    density = blame.density[rows]
    held = rounded((pieces.end - origin) * density) - rounded((pieces.start - origin) * density)
    return replace(pieces, held=held), rows, window


def condensed(blame: Blame, hold: Ints, boundaries: Ints) -> Blame:
    """Returns one piece for each site in each stretch of a hold between two `boundaries`.

    The pieces of a stretch lose their order, which changes no total.
    """
    if not len(blame):
        return blame
    stretches = Spans.of(0, np.append(0, boundaries), np.append(boundaries, FOREVER))
    pieces, rows, stretch = _cut(blame, stretches[stretches.duration > 0])
    first, same = group(hold[rows], stretch, pieces.site)
    hold = hold[rows][first]
    site = pieces.site[first]
    held = rounded(sum_by(same, pieces.held, len(first)))

    # The pieces of a stretch cover it, so they can be laid end to end. In a folded hold they
    # share the time in which the thread did not hold the GIL.
    opens = run_starts(hold, stretch[first])
    part = np.cumsum(opens) - 1
    count = int(opens.sum())
    begin = min_by(part[same], pieces.start, count)[part]
    total = rounded(sum_by(part, held, count))[part]
    idle = max_by(part[same], pieces.end, count)[part] - begin - total
    after = np.cumsum(held) - (np.cumsum(held) - held)[opens][part]
    start, end = (
        begin + t + rounded(t / np.maximum(total, 1) * idle) for t in (after - held, after)
    )

    kept = np.flatnonzero(run_starts(hold, site))
    end = np.maximum.reduceat(end, kept)
    held = np.add.reduceat(held, kept)
    return Blame(pieces.thread[first[kept]], start[kept], end, held, site[kept])[held > 0]


def with_stacks(waits: Waits, samples: Samples) -> Waits:
    """Puts the number of each wait's stack into `site`."""
    stacks = np.zeros(len(waits), np.int64)
    rows = np.searchsorted(waits.start, samples.time)
    found = np.append(waits.start, FOREVER)[rows] - samples.time <= WAIT_SAMPLE_SLACK_NS
    stacks[rows[found]] = samples.stack[found]
    return replace(waits, site=stacks)
