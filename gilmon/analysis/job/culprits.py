"""Joins the holders that are the same thread at the same place in different ranks or runs."""

from collections.abc import Hashable
from functools import cached_property

from msgspec.structs import replace

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import thread_role
from gilmon.analysis.rows import grouped, part_key, row_key, summed
from gilmon.analysis.summary import FIXES_BY_STEP, BlockedPlace, Chain, Holder, Part, RankSummary
from gilmon.analysis.what_if import Removal, WhatIf
from gilmon.sites import Site, user_calls

# A part is told apart if it has this much of its row's cost, or some of it and far longer holds.
_NOTABLE_SHARE = 0.15
_SOME_SHARE = 0.02


class Culprit:
    def __init__(self, members: list[tuple[RankSummary, Holder]]) -> None:
        self.members = members
        self.holders = holders = [holder for _, holder in members]
        # The most harmful of them speaks for all.
        self.rank, self.holder = max(members, key=lambda member: member[1].cost_ns)
        self.cost_ns = sum(holder.cost_ns for holder in holders)
        self.indirect_ns = sum(holder.indirect_ns for holder in holders)
        self.direct_ns = sum(holder.direct_ns for holder in holders)
        self.max_hold_ns = max(holder.max_hold_ns for holder in holders)
        self.holds = sum(holder.holds for holder in holders)
        self.ranks = list(dict.fromkeys(rank.rank for rank, _ in members))
        self.workers = {holder.worker for holder in holders if holder.worker}
        # These go with the same fix, this one too, and together they cost so much.
        self.fixed_together: list[Culprit] = []
        self.fix_ns = self.cost_ns
        # This is the most that the job would gain without it, or without its fix if it leads that.
        self.lost_ns = 0.0

    def removals(self) -> tuple[Removal, Removal]:
        """Returns all that its fix may remove, and what it surely does."""
        fix = self.holder.fix

        def is_sure(other: Culprit) -> bool:
            if fix.is_sure or other is self:
                return True
            is_spread = not fix.is_loop or self.site.cause == other.site.cause == "python"
            own, others = (user_calls(c.site.stack)[0][-1:] for c in (self, other))
            return is_spread and [f.function for f in own] == [f.function for f in others]

        return _removal(self.fixed_together), _removal(list(filter(is_sure, self.fixed_together)))

    @property
    def site(self) -> Site:
        return self.parts[0].site

    @cached_property
    def parts(self) -> list[Part]:
        """Lists the notable ones, costliest first. A single one has the row's figures."""
        parts = sorted((p for h in self.holders for p in h.parts), key=lambda part: -part.cost_ns)
        totals = [
            replace(
                summed(some, *Part.__struct_fields__[1:]),
                max_hold_ns=max(part.max_hold_ns for part in some),
            )
            for some in grouped(parts, lambda part: part_key(part.site))
        ]
        main, *others = sorted(totals, key=lambda part: -part.cost_ns)
        long_ns = max(2 * main.max_hold_ns, guess.LONG_STALL_NS)

        def is_notable(part: Part) -> bool:
            share = _SOME_SHARE if part.max_hold_ns >= long_ns else _NOTABLE_SHARE
            return part.cost_ns >= share * self.cost_ns

        others = list(filter(is_notable, others))
        if others or not guess.is_most(main.cost_ns, self.cost_ns):
            return [main, *others]
        return [replace(main, max_hold_ns=self.max_hold_ns)]

    @property
    def worth(self) -> float:
        """The job gains this share of the time for which its fix held the victims up."""
        return self.fixed_together[0].lost_ns / self.fix_ns

    @property
    def is_hidden(self) -> bool:
        """Tells whether a GPU worked through most of the waits that it caused."""
        return guess.is_most(sum(holder.hidden_ns for holder in self.holders), self.cost_ns)

    def chain(self) -> tuple[Chain, BlockedPlace] | None:
        """Tells how its indirect wait came about, and where that kept a victim blocked."""
        chain = self.holder.chain
        place = self.rank.places.get(chain.place) if chain else None
        return (chain, place) if chain and place else None

    @property
    def is_mixed(self) -> bool:
        return len(self.parts) > 1 or not guess.is_most(self.parts[0].cost_ns, self.cost_ns)


def _removal(culprits: list[Culprit]) -> Removal:
    holders = (holder for culprit in culprits for holder in culprit.holders)
    return Removal(dict.fromkeys(holders, 1), moved=[culprits[0].holder])


def find_culprits(what_if: WhatIf) -> list[Culprit]:
    """The costliest line of each fix ranks by what the whole fix would gain, so that the layout of
    the code does not decide what comes first."""
    # The ranks share their sites, so each key is worked out once.
    keys: dict[tuple[str, int], Hashable] = {}

    def key(member: tuple[RankSummary, Holder]) -> Hashable:
        holder = member[1]
        if (same := (holder.thread, id(holder.site))) not in keys:
            keys[same] = row_key(thread_role(holder.thread), holder.site)
        return keys[same], bool(holder.worker)

    members = ((rank, holder) for rank in what_if.ranks for holder in rank.holders)
    culprits = sorted(map(Culprit, grouped(members, key)), key=lambda culprit: -culprit.cost_ns)
    fixes = grouped(culprits, lambda culprit: culprit.holder.fix_key)
    fixes.sort(key=lambda together: -sum(culprit.cost_ns for culprit in together))
    usual_worth = what_if.without_anything.gain_ns / max(sum(c.cost_ns for c in culprits), 1)
    for number, together in enumerate(fixes):
        together.sort(key=lambda culprit: culprit.site.is_collector)
        fix_ns = sum(culprit.cost_ns for culprit in together)
        gain_ns = fix_ns * usual_worth
        if number < FIXES_BY_STEP:
            gain_ns = what_if(_removal(together)).gain_ns
        for culprit in together:
            culprit.fixed_together = together
            culprit.fix_ns = fix_ns
            alone_ns = min(culprit.cost_ns * max(gain_ns / fix_ns, 1), gain_ns)
            # Fixes that run into the same limit gain the same, and then go by their waits.
            culprit.lost_ns = round(gain_ns if culprit is together[0] else alone_ns, -3)
    ranked = (culprit for together in fixes for culprit in together)
    return sorted(ranked, key=lambda culprit: (-culprit.lost_ns, -culprit.fix_ns))


def ranked_holders(culprits: list[Culprit]) -> list[tuple[RankSummary, Holder, float]]:
    """Lists each rank's holders apart, with their gain. A fix is made on all ranks, so the rank on
    which it cost most has the job's gain, and the others have less in proportion."""
    rows = [
        (rank, holder, culprit.lost_ns * (holder.cost_ns / culprit.holder.cost_ns))
        for culprit in culprits
        for rank, holder in sorted(culprit.members, key=lambda member: -member[1].cost_ns)
    ]
    return sorted(rows, key=lambda row: -row[2])
