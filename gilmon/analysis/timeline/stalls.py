"""The tables of a timeline, and the two sums that join them.

Every row has a weight, which is the share of its span that it stands for. So a row that totals many
brief waits is used like any other. Every row is also in a lane, and a cause explains the stalls of
its own lane for as long as they overlap. All who wait for one GIL share a lane, which spares us a
row for each pair of a hold and a wait.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gilmon.analysis.timeline.kinds import KINDS, Trait
from gilmon.intervals import Coverage, containing, intersect, run_starts, time_within
from gilmon.model import Floats, Ints, Mask, Spans

Self = TypeVar("Self", bound="Stalls")


@dataclass(frozen=True)
class Weighted(Spans):
    is_frugal = True
    weight: Floats

    @property
    def ns(self) -> Floats:
        return self.weight * self.duration

    def negated(self) -> "Weighted":
        return Weighted(self.thread, self.start, self.end, -self.weight)

    def coverage(self) -> Coverage:
        return Coverage(self, self.weight)


@dataclass(frozen=True)
class InLanes(Weighted):
    lane: Ints
    site: Ints
    kind: Ints

    @property
    def by_lane(self) -> Spans:
        return Spans(self.lane, self.start, self.end)


@dataclass(frozen=True)
class Stalls(InLanes):
    """Times in which a thread could not get on with its work."""

    # A row is folded if it totals `count` stalls somewhere in its span.
    is_folded: Ints
    count: Ints
    # The pieces of a row that has been cut have the same origin.
    origin: Ints
    # This share of its time has a cause.
    kept: Floats
    # The longest of those stalls, and the most of one that has a cause.
    longest: Floats
    longest_kept: Floats
    # The thread that ended the stall, or NOBODY, and the part of it spent waiting for a core.
    waker: Ints
    lag: Ints

    def are(self, trait: Trait) -> Mask:
        return np.array([trait in kind for kind in KINDS])[self.kind]

    def during(self: Self, windows: Spans) -> Self:
        """Cuts them to the windows, which are disjoint and in order."""
        window = containing(windows, self.start)
        if (self.end <= np.append(windows.end, 0)[window]).all():
            return self
        pieces, rows, _ = intersect(self, windows)
        lag = np.maximum(pieces.end - (self.end - self.lag)[rows], 0)
        return replace(pieces, lag=lag, count=pieces.count * run_starts(rows))

    def as_one(self: Self) -> Self:
        """Counts a moment once even if several threads stall in it. Whether folded stalls overlap
        is not known, and taking them to be apart can never acquit the GIL."""
        return self.without_overlaps(self.is_folded == 0)


@dataclass(frozen=True)
class Causes(InLanes):
    """What was in the way: `thread` is the culprit, and `site` is what it did."""

    # It stands for this much time of a hold, or of a run of so many `holds`. The causes in one lane
    # that are parts of the same have the same number `hold`.
    held: Floats
    holds: Ints
    hold: Ints
    # The longest of the run, if that is known.
    longest: Ints
    # Someone waited through each of them for a whole switch interval, and this share ended then.
    fills_interval: Ints
    forced_out: Floats
    # The only thread that its lane is for, or NOBODY.
    waiter: Ints


def blame(stalls: InLanes, causes: InLanes) -> Floats:
    """Returns for each cause how much time of these stalls it explains."""
    return time_within(causes.by_lane, stalls.by_lane, stalls.weight) * causes.weight


def explained(stalls: InLanes, causes: InLanes) -> Floats:
    """Returns for each stall how much of its time these causes explain."""
    return blame(causes, stalls)
