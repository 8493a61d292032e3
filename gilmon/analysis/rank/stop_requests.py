"""Who asked for the stops of the world that laggards held up."""

import numpy as np

from gilmon.activities import COLLECTIONS
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.summary import StopRequest
from gilmon.intervals import group, hold_of, sum_by
from gilmon.model import FoldedWaits, Mask, Process


def waits_for_laggards(contention: Contention) -> tuple[FoldedWaits, Mask]:
    """Also whether each was for a collection."""
    process, folded = contention.process, contention.folded_waits
    waits = folded[process.in_pause(folded.site, "stopping")]
    return waits, hold_of(process.activities.of_kind(*COLLECTIONS), waits) >= 0


def longest_request(contentions: list[Contention]) -> StopRequest | None:
    """Collections go by their thread, since the line that sets one off is incidental."""
    found = (_longest(some.process, *waits_for_laggards(some)) for some in contentions)
    return max(filter(None, found), key=lambda request: request.waited_ns, default=None)


def _longest(process: Process, waits: FoldedWaits, is_collection: Mask) -> StopRequest | None:
    if not len(waits):
        return None
    first, same = group(waits.thread, np.where(is_collection, -1, waits.site))
    totals = sum_by(same, waits.waited, len(first))
    row = first[totals.argmax()]
    stack = process.sites[waits.site[row]].stack
    is_incidental = is_collection[row] and not any("gc.collect(" in f.source for f in stack[:1])
    return StopRequest(
        process.threads[waits.thread[row]].name,
        () if is_incidental else stack,
        bool(is_collection[row]),
        int(totals.max()),
    )
