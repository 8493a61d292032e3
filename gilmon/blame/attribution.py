"""Spreads the samples over the contended holds: which site stands for which stretch of time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gilmon.blame.causes import sample_sites
from gilmon.blame.stacks import SiteTable, Stacks
from gilmon.intervals import (
    FOREVER,
    Coverage,
    containing,
    gaps,
    group,
    intersect,
    run_starts,
    sum_by,
)
from gilmon.model import UNKNOWN_SITE, Ints, Site, Spans
from gilmon.spool import layout
from gilmon.spool.reader import Records

# A sample stands for at most this much contended time on either side of it: a few sampling
# intervals. What lies further from every sample is unknown, unless those at both ends agree.
_REACH_NS = 1_500_000
# Holds contended for less than this can fall between two samples.
_BRIEF_NS = 600_000


def sampled_blame(
    parts: Spans, samples: Records, time: Ints, stacks: Stacks, table: SiteTable
) -> Spans:
    """Cuts the contended parts of one thread's holds into pieces, each labelled with a site."""
    hold = containing(parts, time)
    samples, time, hold = samples[hold >= 0], time[hold >= 0], hold[hold >= 0]
    if not len(samples):
        return parts
    sites = sample_sites(samples, time, hold, stacks, table)
    python = samples["kind"] != layout.CPU_STACK
    stack = samples["stack"][python].astype(np.int64)
    time, hold, sites = time[python], hold[python], sites[python]
    explained = Spans.join(
        [
            _around_samples(parts, time, hold, stack, sites),
            _between_samples(parts, time, hold, sites),
        ]
    )
    return overlay(parts, explained.by_start(), lambda _, site: site)


def _around_samples(parts: Spans, time: Ints, hold: Ints, stack: Ints, sites: Ints) -> Spans:
    if not len(time):
        return Spans.empty()
    first = run_starts(hold)
    agrees_with_previous = ~run_starts(hold, stack)
    middle = time - np.diff(time, prepend=time[0]) // 2
    start = np.where(first, parts.start[hold], middle)
    end = np.where(np.roll(first, -1), parts.end[hold], np.roll(middle, -1))
    # The sampler slows down in a very long hold.
    reach = np.maximum(_REACH_NS, (time - parts.start[hold]) // 100)
    start = np.where(agrees_with_previous, start, np.maximum(start, time - reach))
    end = np.where(np.roll(agrees_with_previous, -1), end, np.minimum(end, time + reach))
    return Spans.of(0, start, end, sites)


def _between_samples(parts: Spans, time: Ints, hold: Ints, sites: Ints) -> Spans:
    """Gives a brief hold without a sample the site of the nearest sample in another brief hold.

    Nearness is measured on a clock that runs only during such holds, so each sample stands for
    the time that a sample always stands for, however that time is chopped up.
    """
    brief = parts.duration < _BRIEF_NS
    length = np.where(brief, parts.duration, 0)
    position = np.cumsum(length) - length
    donors = np.flatnonzero(brief[hold])
    if not len(donors):
        return Spans.empty()
    donor_position = (position[hold] + time - parts.start[hold])[donors]
    brief[hold] = False
    wanted = (position + length // 2)[brief]
    nearest = np.searchsorted((donor_position[:-1] + donor_position[1:]) // 2, wanted)
    in_reach = abs(donor_position[nearest] - wanted) <= _REACH_NS
    return replace(parts[brief], label=sites[donors[nearest]])[in_reach]


def overlay(blame: Spans, cover: Spans, combine: Callable[[int, int], int]) -> Spans:
    """Where `cover` lies over `blame`, the label becomes combine(old label, cover's label).

    `cover` is disjoint and in order.
    """
    cover = cover[cover.duration > 0]
    if not len(cover):
        return blame
    uncovered = gaps(cover)
    windows = Spans.join([cover, Spans.of(0, uncovered.start, uncovered.end, -1)]).by_start()
    pieces, rows, window = intersect(blame, windows)
    over = windows.label[window]
    first, pair = group(pieces.label, over)
    labels = [
        old if new < 0 else combine(old, new)
        for old, new in zip(pieces.label[first].tolist(), over[first].tolist(), strict=True)
    ]
    held = np.rint(pieces.duration * blame.density[rows])
    return Spans.of(pieces.thread, pieces.start, pieces.end, np.array(labels, np.int64)[pair], held)


def with_collections(blame: Spans, collections: Spans, table: SiteTable) -> Spans:
    """The collector's own account of its pauses is exact, and overrules the samples' cause."""

    def collecting(site: int, generation: int) -> int:
        stack = table.sites[site].stack if site != UNKNOWN_SITE else ()
        return table.number(Site(stack, cause="gc", generation=generation))

    return overlay(blame, collections, collecting)


def with_forks(blame: Spans, forks: Spans, table: SiteTable) -> Spans:
    """A fork's span includes other fork handlers, which keep what was sampled in them."""

    def forking(sampled: int, fork: int) -> int:
        return fork if table.sites[sampled].stack in ((), table.sites[fork].stack) else sampled

    return overlay(blame, forks, forking)


def condensed(blame: Spans, parts: Spans, boundaries: Coverage) -> Spans:
    """One piece for each site in each stretch of a hold in which the same threads wait.

    The pieces of a stretch lose their order, which changes no total.
    """
    stretches = Spans.of(0, boundaries.times, np.append(boundaries.times[1:], FOREVER))
    pieces, _, stretch = intersect(blame, stretches[stretches.duration > 0])
    hold = containing(parts, pieces.start)
    first, same = group(hold, stretch, pieces.label)
    length = sum_by(same, pieces.duration, len(first)).astype(np.int64)
    hold, label = hold[first], pieces.label[first]
    # The pieces of a hold cover it, so they can be laid end to end from its start.
    elapsed = np.cumsum(length) - length
    start = (
        parts.start[hold] + elapsed - np.maximum.accumulate(np.where(run_starts(hold), elapsed, 0))
    )
    kept = np.flatnonzero(run_starts(hold, label))
    length = np.add.reduceat(length, kept) if len(kept) else length
    start, hold = start[kept], hold[kept]
    held = np.rint(length * parts.density[hold])
    return Spans.of(parts.thread[hold], start, start + length, label[kept], held)
