"""Joins the holders that are the same thread at the same place in different ranks or runs."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import Holder, RankSummary


@dataclass
class Culprit:
    # The most harmful of its holders, whose site stands for all.
    holder: Holder
    # Both kinds of wait, and the indirect part of that.
    cost_ns: float = 0
    indirect_ns: float = 0
    max_hold_ns: float = 0
    holds: int = 0
    waits: int = 0
    waits_of_one_interval: int = 0
    ranks: list[int | None] = field(default_factory=list)
    workers: set[str] = field(default_factory=set)
    # (index of the rank's summary, index of the holder in it)
    members: list[tuple[int, int]] = field(default_factory=list)


def _place(holder: Holder) -> Hashable:
    site = holder.site
    frames = [frame for frame in (site.frame, *site.stack[:1]) if frame]
    if site.cause == "python":
        frames = frames[:1]
    lines = tuple(dict.fromkeys((frame.file, frame.line) for frame in frames))
    return thread_role(holder.thread), lines or (site.cause, site.native_call), bool(holder.worker)


def find_culprits(ranks: list[RankSummary]) -> list[Culprit]:
    """Most harmful first."""
    culprits: dict[Hashable, Culprit] = {}
    for rank_index, rank in enumerate(ranks):
        for holder_index, holder in enumerate(rank.holders):
            culprit = culprits.setdefault(_place(holder), Culprit(holder))
            if holder.cost_ns > culprit.holder.cost_ns:
                culprit.holder = holder
            culprit.cost_ns += holder.cost_ns
            culprit.indirect_ns += holder.indirect_ns
            culprit.workers.update([holder.worker] if holder.worker else [])
            culprit.max_hold_ns = max(culprit.max_hold_ns, holder.max_hold_ns)
            culprit.holds += holder.holds
            culprit.waits += holder.waits
            culprit.waits_of_one_interval += holder.waits_of_one_interval
            if rank.rank not in culprit.ranks[-1:]:
                culprit.ranks.append(rank.rank)
            culprit.members.append((rank_index, holder_index))
    return sorted(culprits.values(), key=lambda culprit: -culprit.cost_ns)
