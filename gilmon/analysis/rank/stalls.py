"""The single waits that were long enough to notice."""

from dataclasses import dataclass

import numpy as np

from gilmon.analysis.summary import CONTENDED_AT_ONCE_NS
from gilmon.intervals import group, intersect, run_starts, sum_by
from gilmon.model import Process, Rank, is_helper
from gilmon.sites import Site

# Two readings of a recording may put the same moment this far apart.
_SLACK_NS = 2_000_000


@dataclass(eq=False)
class Stall:
    rank: int | None
    pid: int
    tid: int
    worker: str
    thread: str
    start: int
    end: int
    goes_on: bool
    # Who kept the GIL for most of it, and where.
    holder: str
    site: Site

    def overlaps(self, other: "Stall") -> bool:
        is_same_thread = (self.pid, self.tid) == (other.pid, other.tid)
        return is_same_thread and max(self.start, other.start) + _SLACK_NS < min(
            self.end, other.end
        )


def latest_stalls(rank: Rank, count: int) -> list[Stall]:
    return [
        stall
        for process in rank.processes
        for find in (_of, _pauses_of)
        for stall in find(process, rank.number, count)
    ]


def _of(process: Process, rank: int | None, count: int) -> list[Stall]:
    waits, facts = process.waits[process.waits.duration >= CONTENDED_AT_ONCE_NS], process.facts
    stalls = []
    for row in np.argsort(waits.end)[-count:].tolist():
        wait, waiter = waits[row : row + 1], process.threads[waits.thread[row]]
        pieces = intersect(process.blame, wait)[0]
        first, same = group(pieces.thread, pieces.site)
        kept = sum_by(same, pieces.duration, len(first))
        if is_helper(waiter.name) or 2 * kept.sum() < wait.duration[0]:
            continue  # The GIL was mostly free, and the thread had no core.
        worst, end = first[kept.argmax()], int(wait.end[0])
        stalls.append(
            Stall(
                rank,
                facts.pid,
                waiter.tid,
                facts.name if facts.is_worker else "",
                waiter.name,
                int(wait.start[0]),
                end,
                end >= process.end,
                process.threads[pieces.thread[worst]].name,
                process.sites[pieces.site[worst]],
            )
        )
    return stalls


def _pauses_of(process: Process, rank: int | None, count: int) -> list[Stall]:
    blame, facts = process.folded_blame, process.facts
    blame = blame[process.in_pause(blame.site) & (blame.longest >= CONTENDED_AT_ONCE_NS)]
    blame = blame[np.lexsort((-blame.caused, blame.thread, blame.end))]
    blame = blame[run_starts(blame.end, blame.thread)][-count:]
    columns = blame.thread, blame.start, blame.end, blame.holder, blame.site
    return [
        Stall(
            rank,
            facts.pid,
            process.threads[waiter].tid,
            facts.name if facts.is_worker else "",
            process.threads[waiter].name,
            start,
            end,
            end >= process.end,
            process.threads[holder].name,
            process.sites[site],
        )
        for waiter, start, end, holder, site in zip(*(c.tolist() for c in columns), strict=True)
        if not is_helper(process.threads[waiter].name)
    ]
