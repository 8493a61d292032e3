"""Which waits a free-threaded build would take away."""

import math
from collections import defaultdict

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import Holder, Part, RankSummary
from gilmon.analysis.timeline import kinds
from gilmon.analysis.what_if.outcome import Removal
from gilmon.sites import FORKS


def without_the_gil(ranks: list[RankSummary]) -> Removal:
    shares: dict[Holder, float] = {}
    for rank in ranks:
        in_calls_ns: dict[int, float] = defaultdict(float)
        for holder in rank.holders:
            in_calls_ns[holder.pid] += sum(part.held_ns for part in holder.parts if _can_lag(part))
        # A collection could begin only while no long call had the GIL.
        rates = {
            p.facts.pid: p.full_collections / max(p.counted_ns - in_calls_ns[p.facts.pid], 1)
            for p in reversed(rank.processes)
        }
        shares |= dict.fromkeys(rank.holders, 0)
        for holder in (holder for holder in rank.holders if holder.kind == kinds.GIL):
            lasting_ns = sum(p.cost_ns * _lasting(p, rates[holder.pid]) for p in holder.parts)
            shares[holder] = 1 - lasting_ns / max(sum(part.cost_ns for part in holder.parts), 1)
    return Removal(shares, rest=1, frees_threads=True)


def _can_lag(part: Part) -> bool:
    return part.site.cause in ("native", "blocked", "dealloc")


def _lasting(part: Part, collections_per_ns: float) -> float:
    """Forks and collections of the whole heap stop the world there too. From the first
    collection that falls into a long call, everyone waits for the rest of that call."""
    site = part.site
    if site.syscall in FORKS:
        return 1
    if site.is_collector:
        return 1 if site.generation == 2 else guess.walks_the_heap(part.held_ns / part.holds)
    expected = collections_per_ns * part.held_ns / part.holds
    return 1 + math.expm1(-expected) / expected if expected and _can_lag(part) else 0
