"""What of a step's waiting would remain on a free-threaded build, and what the cores allow."""

import math
from collections import defaultdict

from gilmon.analysis.summary import LONG_COLLECTION_NS, Holder, Part, RankSummary
from gilmon.model import Machine
from gilmon.sites import FORKS


def lasting_share(rank: RankSummary) -> float:
    """Of the wait that the rank's holders cause."""
    in_calls_ns: dict[int, float] = defaultdict(float)
    for holder in rank.holders:
        in_calls_ns[holder.pid] += sum(part.held_ns for part in holder.parts if _can_lag(part))
    # A collection could begin only while no long call had the GIL.
    rates = {
        p.facts.pid: p.full_collections / max(p.counted_ns - in_calls_ns[p.facts.pid], 1)
        for p in reversed(rank.processes)
    }
    lasting_ns = sum(h.cost_ns * _lasting_of(h, rates[h.pid]) for h in rank.holders)
    return lasting_ns / max(sum(holder.cost_ns for holder in rank.holders), 1)


def _lasting_of(holder: Holder, collections_per_ns: float) -> float:
    if holder.site.pause:  # From before an import turned the GIL on.
        return 1
    lasting_ns = sum(part.cost_ns * _lasting(part, collections_per_ns) for part in holder.parts)
    return lasting_ns / max(sum(part.cost_ns for part in holder.parts), 1)


def _can_lag(part: Part) -> bool:
    return part.site.cause in ("native", "blocked", "dealloc")


def _lasting(part: Part, collections_per_ns: float) -> float:
    """Collections of the whole heap stay, and the others go. From the first collection that falls
    into a long call, everyone waits for the rest of that call."""
    site = part.site
    if site.is_collector:
        return float(site.generation == 2 or part.max_hold_ns >= LONG_COLLECTION_NS)
    if site.syscall in FORKS:  # A fork stops the world too.
        return 1
    expected = collections_per_ns * part.held_ns / part.holds
    return 1 + math.expm1(-expected) / expected if expected and _can_lag(part) else 0


def on_the_cores(path: float, step: float, ranks: list[RankSummary], running: list[float]) -> float:
    """A step whose path takes this long, among threads that no longer take turns.

    `step` is the recorded one, and `running` the cores that each rank's trainer used in it.
    """
    needed: dict[Machine, float] = defaultdict(float)
    others: dict[Machine, float] = defaultdict(float)
    for rank, own in zip(ranks, running, strict=True):
        cpus = rank.main.facts.machine
        needed[cpus] += step * (own + sum(h.cores for h in rank.helpers if h.is_needed))
        others[cpus] += sum(h.unhindered_cores for h in rank.helpers if not h.is_needed)

    def slowed(work: float, other_cores: float, cores: float) -> float:
        # The scheduler shares the cores evenly among the threads that are ready to run.
        busy = min(work, path)
        at_once = work / max(busy, 1)
        return path + busy * max((at_once + other_cores) / cores - 1, 0)

    return max((slowed(needed[k], others[k], k.cores) for k in needed if k.cores), default=path)
