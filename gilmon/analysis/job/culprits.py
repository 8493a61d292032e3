"""Joins the holders that are the same thread at the same place in different ranks or runs."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from gilmon.analysis.summary import Holder, RankSummary


@dataclass
class Culprit:
    # The most harmful of its holders, whose site stands for all.
    holder: Holder
    caused_ns: float = 0
    max_hold_ns: float = 0
    holds: int = 0
    waits: int = 0
    waits_of_one_interval: int = 0
    ranks: list[int | None] = field(default_factory=list)
    # (index of the rank's summary, index of the holder in it)
    members: list[tuple[int, int]] = field(default_factory=list)


def thread_role(name: str) -> str:
    """A thread's name without its serial numbers: a DataLoader starts a new one each epoch."""
    return re.sub(r"\d+", "N", name)


def _place(holder: Holder) -> Hashable:
    site = holder.site
    frames = [frame for frame in (site.frame, *site.stack[:1]) if frame]
    if site.cause == "python":
        frames = frames[:1]
    lines = tuple(dict.fromkeys((frame.file, frame.line) for frame in frames))
    return thread_role(holder.thread), lines or (site.cause, site.native_call)


def find_culprits(ranks: list[RankSummary]) -> list[Culprit]:
    """Most harmful first."""
    culprits: dict[Hashable, Culprit] = {}
    for rank_index, rank in enumerate(ranks):
        for holder_index, holder in enumerate(rank.holders):
            culprit = culprits.setdefault(_place(holder), Culprit(holder))
            if holder.caused_ns > culprit.holder.caused_ns:
                culprit.holder = holder
            culprit.caused_ns += holder.caused_ns
            culprit.max_hold_ns = max(culprit.max_hold_ns, holder.max_hold_ns)
            culprit.holds += holder.holds
            culprit.waits += holder.waits
            culprit.waits_of_one_interval += holder.waits_of_one_interval
            if rank.rank not in culprit.ranks[-1:]:
                culprit.ranks.append(rank.rank)
            culprit.members.append((rank_index, holder_index))
    return sorted(culprits.values(), key=lambda culprit: -culprit.caused_ns)
