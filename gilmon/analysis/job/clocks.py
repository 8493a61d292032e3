"""Aligns the ranks' clocks: a collective ends at nearly the same moment on all of them."""

from dataclasses import dataclass

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import Syncs


@dataclass(frozen=True)
class ClockFix:
    shift_ns: int = 0
    # How far the ends of matching collectives still lie apart, in nine cases out of ten. None if
    # there were none to match.
    error_ns: int | None = 0


def align_clocks(ranks: list[tuple[str, list[Syncs]]]) -> list[ClockFix]:
    """Takes each rank's host and its ways of seeing collectives, best first. The first rank that
    has any is the reference."""
    host, reference = next((r for r in ranks if any(syncs.step for syncs in r[1])), ranks[0])
    fixes = []
    for other_host, ways in ranks:
        shares_clock = ways is reference or (bool(host) and other_host == host)
        fix = ClockFix(0, 0 if shares_clock else None)
        for ours, theirs in zip(reference, ways, strict=True):
            _, here, there = np.intersect1d(ours.step, theirs.step, return_indices=True)
            if ways is reference or not len(here):
                continue
            offsets = np.array(ours.end)[here] - np.array(theirs.end)[there]
            shift = int(np.sort(offsets)[len(offsets) // 2])
            error = int(np.percentile(abs(offsets - shift), 90, method="higher"))
            if not shares_clock or abs(shift) > max(10 * error, guess.SAME_HOST_TOLERANCE_NS):
                fix = ClockFix(shift, error)
            break
        fixes.append(fix)
    return fixes
