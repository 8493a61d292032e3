"""Joins the holders that are the same thread at the same place in different ranks or runs."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from gilmon.analysis.roles import thread_role
from gilmon.analysis.rows import part_key, row_key
from gilmon.analysis.summary import CONTENDED_AT_ONCE_NS, Holder, Part, RankSummary
from gilmon.sites import Site

# A part is told apart if it has this much of its row's cost, or some of it and far longer holds.
_NOTABLE_SHARE, _SOME_SHARE = 0.15, 0.02
_SUMMED = (
    "cost_ns", "held_ns", "holds", "waits", "waits_of_one_interval", "whole_intervals_ns",
    "checking_ns", "testing_ns",
)  # fmt: skip


@dataclass(eq=False)
class Culprit:
    # The most harmful of its holders.
    holder: Holder
    # Both kinds of wait, and the indirect part of that.
    cost_ns: float = 0
    indirect_ns: float = 0
    max_hold_ns: float = 0
    holds: int = 0
    ranks: list[int | None] = field(default_factory=list)
    workers: set[str] = field(default_factory=set)
    # (index of the rank's summary, index of the holder in it)
    members: list[tuple[int, int]] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)

    @property
    def site(self) -> Site:
        return self.parts[0].site

    @cached_property
    def parts(self) -> list[Part]:
        """The notable ones, costliest first. If there is just one, it has the row's figures."""
        parts: dict[Hashable, Part] = {}
        for part in sorted((p for h in self.holders for p in h.parts), key=lambda p: -p.cost_ns):
            if (total := parts.setdefault(key := part_key(part.site), part)) is not part:
                sums = {name: getattr(total, name) + getattr(part, name) for name in _SUMMED}
                longest_ns = max(total.max_hold_ns, part.max_hold_ns)
                parts[key] = replace(total, max_hold_ns=longest_ns, **sums)
        main, *others = sorted(parts.values(), key=lambda part: -part.cost_ns)
        long_ns = max(2 * main.max_hold_ns, CONTENDED_AT_ONCE_NS)
        others = [
            part
            for part in others
            if part.cost_ns
            >= self.cost_ns * (_SOME_SHARE if part.max_hold_ns >= long_ns else _NOTABLE_SHARE)
        ]
        if others or 2 * main.cost_ns < self.cost_ns:
            return [main, *others]
        return [replace(main, max_hold_ns=self.max_hold_ns)]

    @property
    def is_mixed(self) -> bool:
        return len(self.parts) > 1 or 2 * self.parts[0].cost_ns < self.cost_ns


def find_culprits(ranks: list[RankSummary]) -> list[Culprit]:
    """Most harmful first."""
    culprits: dict[Hashable, Culprit] = {}
    keys: dict[tuple[str, int], Hashable] = {}  # The ranks share their sites.
    for rank_index, rank in enumerate(ranks):
        for holder_index, holder in enumerate(rank.holders):
            if (same := (holder.thread, id(holder.site))) not in keys:
                keys[same] = row_key(thread_role(holder.thread), holder.site)
            culprit = culprits.setdefault((keys[same], bool(holder.worker)), Culprit(holder))
            if holder.cost_ns > culprit.holder.cost_ns:
                culprit.holder = holder
            culprit.cost_ns += holder.cost_ns
            culprit.indirect_ns += holder.indirect_ns
            culprit.workers.update([holder.worker] if holder.worker else [])
            culprit.max_hold_ns = max(culprit.max_hold_ns, holder.max_hold_ns)
            culprit.holds += holder.holds
            if rank.rank not in culprit.ranks[-1:]:
                culprit.ranks.append(rank.rank)
            culprit.members.append((rank_index, holder_index))
            culprit.holders.append(holder)
    return sorted(culprits.values(), key=lambda culprit: -culprit.cost_ns)
