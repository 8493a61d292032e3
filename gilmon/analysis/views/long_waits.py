"""Single waits that were long enough to notice."""

from dataclasses import dataclass

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import Holder, Selection, StopRequest
from gilmon.analysis.timeline import Timeline, blame, kinds
from gilmon.analysis.timeline.threads import Threads
from gilmon.analysis.views.grouping import top_cause
from gilmon.intervals import group, hold_of, intersect, sum_by
from gilmon.model import ProcessFacts, Rank, Spans, Thread, is_helper


@dataclass(eq=False)
class LongWait:
    rank: int | None
    process: ProcessFacts
    thread: Thread
    start: int
    end: int
    goes_on: bool
    cause: Holder


def latest_long_waits(rank: Rank, count: int) -> list[LongWait]:
    timeline = Timeline(rank, threads := Threads(rank, Selection(), None), Spans.empty())
    waits = timeline.waits[timeline.waits.longest >= guess.LONG_STALL_NS]
    # In the others nobody was in the way for long, and the thread had no core.
    waits = waits[2 * waits.longest_kept > waits.longest]
    found = []
    for row in np.argsort(waits.end)[-count:].tolist():
        wait = waits[row : row + 1]
        waiter = threads.all[wait.thread[0]]
        process = threads.process(wait.thread[0])
        start, end = int(wait.start[0]), int(wait.end[0])
        causes = intersect(timeline.causes, wait)[0]
        if not is_helper(waiter.name) and (top := top_cause(timeline, causes, blame(wait, causes))):
            found.append(
                LongWait(rank.number, process.facts, waiter, start, end, end >= process.end, top)
            )
    return found


def longest_stop_request(timeline: Timeline) -> StopRequest | None:
    """Collections go by their thread, since the line that sets one off is incidental."""
    if not len(waits := timeline.waits[timeline.waits.kind == kinds.STOP_REQUEST]):
        return None
    is_collection = hold_of(timeline.stalls[kinds.Account.COLLECTION].by_start(), waits) >= 0
    first, same = group(waits.thread, np.where(is_collection, -1, waits.site))
    totals = sum_by(same, waits.ns, 0)
    row = first[totals.argmax()]
    stack = timeline.sites[waits.site[row]].stack
    is_incidental = is_collection[row] and not any("gc.collect(" in f.source for f in stack[:1])
    thread = timeline.threads.all[waits.thread[row]].name
    shown = () if is_incidental else stack
    return StopRequest(thread, shown, bool(is_collection[row]), int(totals.max()))
