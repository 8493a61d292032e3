"""Finds the times in which a thread neither held the GIL nor wanted it, and no lock says why.

Such a *sleep* may be a timer, a read of a socket, or work that needs no GIL. Only its timing tells
which.
"""

from dataclasses import dataclass

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.intervals import EndToEnd, run_starts
from gilmon.model import Ints, Spans


@dataclass(frozen=True)
class Sleeps(Spans):
    """They are in order of thread, and then of time."""

    # The thread then waited this long for the GIL.
    late: Ints


def find_sleeps(waits: Spans, holds: Spans, *blocks: Spans) -> Sleeps:
    """Returns each thread's gaps between these spans that begin with a release of the GIL."""
    active = Spans.join([waits, holds, *blocks])
    if not len(active):
        return Sleeps.empty()
    layout = EndToEnd(active, int(active.thread.max()) + 1)
    active = layout.moved(active)
    order = np.argsort(active.start, kind="stable")
    active = active[order]
    since = np.roll(np.maximum.accumulate(active.end), 1)
    late = active.duration * (order < len(waits))
    is_sleep = ~run_starts(active.thread) & (active.start - since >= guess.SHORTEST_SLEEP_NS)
    is_hold = (order >= len(waits)) & (order < len(waits) + len(holds))
    is_sleep &= np.roll(np.maximum.accumulate(active.end * is_hold), 1) == since
    return layout.moved_back(Sleeps(active.thread, since, active.start, late)[is_sleep])
