"""The whole job's results, from its ranks' summaries."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from msgspec.structs import astuple

from gilmon.analysis.job.clocks import ClockFix, align_clocks
from gilmon.analysis.job.culprits import Culprit, find_culprits
from gilmon.analysis.job.estimates import Estimates, estimate
from gilmon.analysis.job.exclusions import without_others_pauses
from gilmon.analysis.job.missing import Missing, find_missing
from gilmon.analysis.job.step_statistics import StepStatistics, step_statistics
from gilmon.analysis.job.stragglers import LateEnding, Straggler, find_stragglers, late_ending
from gilmon.analysis.job.thread_roles import Member, Role, find_roles, find_victims, role_key
from gilmon.analysis.job.totals import (
    GpuTotals,
    blocking_totals,
    gpu_totals,
    op_totals,
    place_totals,
    wait_site_totals,
)
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import (
    BlockedPlace,
    Detour,
    Loop,
    OpCost,
    Pool,
    RankSummary,
    Selection,
    StarvedThread,
    TimeSpent,
    WaitSite,
)

_LEAST_GAIN = 0.03
# A row with less of the wait, or of a thread's time, is not worth reading.
MINOR_SHARE = 0.01


@dataclass
class Finding:
    kind: str
    message: str
    # The time that it is about, by which findings are put in order.
    cost_ns: float = 0
    # The rows that have its figures.
    cites: tuple[Culprit | Role, ...] = ()


@dataclass
class Job:
    ranks: list[RankSummary]
    verdict: str
    # The one with the most to complain of first.
    victims: list[Member]
    roles: list[Role]
    culprits: list[Culprit]
    waited_ns: int
    indirect_ns: int
    handoff_ns: float
    wait_percent: float
    lost_percent: float
    time: TimeSpent
    places: list[BlockedPlace]
    dropped_events: int
    missing: Missing
    steps: StepStatistics | None
    estimates: Estimates | None
    stragglers: list[Straggler]
    late_ending: LateEnding | None
    clocks: list[ClockFix]
    gpu: GpuTotals | None
    ops: list[OpCost]
    wait_sites: list[WaitSite]
    blocking: list[tuple[str, str, float]]
    findings: list[Finding] = field(default_factory=list)
    selection: Selection = field(default_factory=Selection)
    # The part of the recording that it covers, as in "Steps 100 to 119". Empty for the whole.
    window: str = ""
    # The command that gives its report, but for the window. Empty if it came from no file.
    command: str = ""

    @property
    def is_contended(self) -> bool:
        """Whether threads are in a victim's way, by the GIL or by pauses."""
        return bool(self.victims) and self.victims[0].thread.is_contended

    @property
    def has_no_gil(self) -> bool:
        return self.verdict == "gil_disabled"

    @property
    def is_free_threaded_build(self) -> bool:
        return any(r.main.facts.gil_disabled or r.main.facts.gil_import for r in self.ranks)

    @cached_property
    def paused_share(self) -> float:
        """How much of the waiting is pauses. An import can turn the GIL on half way."""
        return _paused_share(self.culprits) if self.is_contended else float(self.has_no_gil)

    @property
    def is_sampled(self) -> bool:
        """Whether any victim was recorded from outside."""
        processes = (p for rank in self.ranks for p in rank.processes)
        return any(p.facts.is_sampled and bool(p.victims or not p.worker) for p in processes)

    @property
    def is_distributed(self) -> bool:
        return len({rank.rank for rank in self.ranks}) > 1

    @property
    def steps_of_all_ranks(self) -> int:
        return sum(len(rank.steps.number) for rank in self.ranks)

    @property
    def is_incomplete(self) -> bool:
        return any(finding.kind in ("incomplete", "dropped_events") for finding in self.findings)

    @property
    def most_lost_percent(self) -> float:
        """If all that the recording lacks was lost too."""
        return self.lost_percent + (100 - self.lost_percent) * self.missing.share

    @property
    def lost_ns(self) -> int:
        return self.waited_ns + self.indirect_ns

    @cached_property
    def counted_ns(self) -> float:
        """A rank's time, less start-up and gilmon's own work."""
        return float(np.median([rank.main.counted_ns for rank in self.ranks]))

    @property
    def size(self) -> int:
        return len({rank.rank for rank in self.ranks if rank.rank is not None})

    @cached_property
    def pools(self) -> list[tuple[list[RankSummary], Pool]]:
        """Each pool that did some work, with its ranks, as it was on the one where it did most."""
        pairs = [(rank, pool) for rank in self.ranks for pool in rank.pools]
        same: dict[str, tuple[list[RankSummary], Pool]] = {}
        for rank, pool in sorted(pairs, key=lambda pair: -pair[1].held_ns):
            if pool.held_ns >= MINOR_SHARE * rank.main.counted_ns:
                same.setdefault(thread_role(pool.name), ([], pool))[0].append(rank)
        return list(same.values())

    @cached_property
    def loops(self) -> list[tuple[int | None, Loop]]:
        """Each with its rank, the one that froze worst first."""
        pairs = [(rank.rank, loop) for rank in self.ranks for loop in rank.loops]
        return sorted(pairs, key=lambda pair: (-pair[1].harm, not pair[1].serves))

    @property
    def longest_freeze_ns(self) -> int:
        return max((loop.longest_ns for _, loop in self.loops), default=0)

    def share_of_time(self, spent_ns: float) -> float:
        return min(spent_ns / self.counted_ns, 1)

    def roles_of(self, worker: str, thread: str) -> list[Role]:
        wanted = role_key(worker, thread)
        return [role for role in self.roles if role_key(role.worker, role.total.name) == wanted]

    @property
    def is_short_of_cores(self) -> bool:
        """Whether the steps would take as long with no wait for the GIL, for lack of cores."""
        if self.estimates is None or self.estimates.without_top_holder.limit != "cores":
            return False
        return self.estimates.without_gil_wait.best > (1 - _LEAST_GAIN) * self.estimates.step

    def is_notable(self, culprit: Culprit) -> bool:
        return self.share_of_wait(culprit.cost_ns) >= MINOR_SHARE

    def share_of_wait(self, caused_ns: float) -> float:
        return caused_ns / max(self.lost_ns, 1)

    def detour_of(self, culprit: Culprit) -> tuple[Detour, BlockedPlace] | None:
        """How its indirect wait came about, and where that kept a victim blocked."""
        holder = culprit.holder
        rank = next(r for r, h in culprit.members if self.ranks[r].holders[h] is holder)
        place = self.ranks[rank].places.get(holder.detour.place) if holder.detour else None
        return (holder.detour, place) if holder.detour and place else None


def share_of_lives(victims: list[Member], spent_ns: int) -> float:
    life_ns = sum(victim.thread.life_ns for victim in victims if not victim.thread.is_stand_in)
    return min(spent_ns / max(life_ns, 1), 1)


def most_starved(job: Job) -> StarvedThread | None:
    return max(filter(None, (r.starved for r in job.ranks)), key=lambda s: s.share, default=None)


def _paused_share(culprits: list[Culprit]) -> float:
    paused_ns = sum(culprit.cost_ns for culprit in culprits if culprit.site.pause)
    return paused_ns / max(sum(culprit.cost_ns for culprit in culprits), 1)


def _verdict(ranks: list[RankSummary], victims: list[Member], culprits: list[Culprit]) -> str:
    """Where an import turned the GIL on, it is not blamed for the pauses before."""
    is_contended = bool(victims) and victims[0].thread.is_contended
    if all(rank.main.facts.gil_disabled for rank in ranks):
        if is_contended:
            return "gil_disabled" if _paused_share(culprits) > 0.5 else "contended"
        if all(rank.main.facts.never_had_a_gil for rank in ranks):
            return "gil_disabled"
    if is_contended:
        return "contended"
    return "unknown" if find_missing(ranks).could_hide_contention else "not_contended"


def analyze(ranks: list[RankSummary]) -> Job:
    ranks = sorted(ranks, key=lambda rank: (rank.rank is None, rank.rank or 0, rank.main.start))
    ranks = without_others_pauses(ranks)
    processes = [(rank, process) for rank in ranks for process in rank.processes]
    victims, culprits = find_victims(ranks), find_culprits(ranks)
    waited_ns = sum(t.waited_ns for _, p in processes for t in p.threads if t.is_victim)
    verdict = _verdict(ranks, victims, culprits)
    stragglers = find_stragglers(ranks)
    if verdict == "gil_disabled":
        stragglers = [replace(s, cause="pause") if s.cause == "gil" else s for s in stragglers]
    return Job(
        ranks=ranks,
        verdict=verdict,
        victims=victims,
        roles=find_roles(ranks, victims),
        culprits=culprits,
        waited_ns=waited_ns,
        indirect_ns=sum(t.indirect_ns for _, p in processes for t in p.threads),
        handoff_ns=max(waited_ns - sum(h.caused_ns for rank in ranks for h in rank.holders), 0),
        lost_percent=100 * share_of_lives(victims, sum(v.thread.lost_ns for v in victims)),
        time=TimeSpent(*map(sum, zip(*(astuple(rank.time) for rank in ranks), strict=True))),
        places=place_totals(ranks),
        wait_percent=100 * share_of_lives(victims, sum(v.thread.waited_ns for v in victims)),
        dropped_events=sum(process.facts.dropped_events for _, process in processes),
        missing=find_missing(ranks),
        steps=step_statistics(ranks),
        estimates=estimate(ranks, culprits),
        stragglers=stragglers,
        late_ending=late_ending(ranks),
        clocks=align_clocks([(r.main.facts.host, r.sync_ends) for r in ranks]),
        gpu=gpu_totals(ranks, culprits),
        ops=op_totals(ranks),
        wait_sites=wait_site_totals(ranks),
        blocking=blocking_totals(ranks),
    )
