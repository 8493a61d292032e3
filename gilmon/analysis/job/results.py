"""The whole job's results, from its ranks' summaries."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from msgspec.structs import astuple, replace

from gilmon.analysis.job.clocks import ClockFix, align_clocks
from gilmon.analysis.job.culprits import Culprit, find_culprits
from gilmon.analysis.job.estimates import Estimates, estimate
from gilmon.analysis.job.exclusions import without_others_pauses
from gilmon.analysis.job.stragglers import LateEnding, Straggler, find_stragglers, late_ending
from gilmon.analysis.job.thread_roles import Member, Role, find_roles, find_victims, role_key
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import (
    BlockedPlace,
    Detour,
    Holder,
    OpCost,
    Pool,
    RankSummary,
    StarvedThread,
    TimeSpent,
    WaitSite,
)
from gilmon.model import Ints
from gilmon.sites import Site

_WORST_STEPS = 20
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
class SlowStep:
    rank: int | None
    number: int
    time: TimeSpent
    holder: Holder | None
    blocked_at: BlockedPlace | None
    gc_ns: int


@dataclass
class StepStatistics:
    count: int
    # (p50, p99)
    duration_ns: tuple[float, float]
    gil_wait_ns: tuple[float, float]
    lost_ns: tuple[float, float]  # With the indirect wait.
    # Of a rank.
    total_ns: float
    mean: TimeSpent
    gil_share: float
    data_share: float
    gc_share: float
    collective_share: float
    worst: list[SlowStep]


@dataclass
class GpuTotals:
    span_ns: int
    idle_ns: int
    during_wait_ns: int
    by_culprit: list[tuple[Culprit, float]]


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

    @property
    def is_contended(self) -> bool:
        return self.verdict == "contended"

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


def analyze(ranks: list[RankSummary]) -> Job:
    ranks = sorted(ranks, key=lambda rank: (rank.rank is None, rank.rank or 0, rank.main.start))
    ranks = without_others_pauses(ranks)
    processes = [(rank, process) for rank in ranks for process in rank.processes]
    victims, culprits = find_victims(ranks), find_culprits(ranks)
    waited_ns = sum(t.waited_ns for _, p in processes for t in p.threads if t.is_victim)
    if all(process.facts.gil_disabled for _, process in processes):
        verdict = "gil_disabled"
    else:
        verdict = "contended" if victims and victims[0].thread.is_contended else "not_contended"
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
        places=_place_totals(ranks),
        wait_percent=100 * share_of_lives(victims, sum(v.thread.waited_ns for v in victims)),
        dropped_events=sum(process.facts.dropped_events for _, process in processes),
        steps=_step_statistics(ranks),
        estimates=estimate(ranks, culprits),
        stragglers=find_stragglers(ranks),
        late_ending=late_ending(ranks),
        clocks=align_clocks([(r.main.facts.host, [r.torch_syncs, r.own_syncs]) for r in ranks]),
        gpu=_gpu_totals(ranks, culprits),
        ops=_op_totals(ranks),
        wait_sites=_wait_site_totals(ranks),
        blocking=_blocking_totals(ranks),
    )


def top_holders(rank: RankSummary) -> dict[int, Holder]:
    """For each row of the rank's steps that had any, the holder that cost it the most."""
    rows, holders, _ = rank.steps.caused
    return {
        row: rank.holders[holder] for row, holder in zip(rows[::-1], holders[::-1], strict=True)
    }


def _step_statistics(ranks: list[RankSummary]) -> StepStatistics | None:
    ranks = [rank for rank in ranks if rank.steps.number]
    if not ranks:
        return None
    names = "number", "duration", "data", "gc", "running", "gil_wait", "indirect", "run_queue"
    number, duration, data, gc, running, wait, indirect, queued = (
        np.concatenate([getattr(rank.steps, column) for rank in ranks]) for column in names
    )
    lost = wait + indirect
    blocked = np.maximum(duration - running - lost - queued, 0)
    spent = np.stack((running, wait, indirect, queued, blocked), axis=1)
    ends = np.cumsum([len(rank.steps.number) for rank in ranks])
    # The ranks of a step take equally long, so each step is shown by the one that waited most.
    order = np.lexsort((-duration, -lost, number))
    distinct, firsts = np.unique(number[order], return_index=True)
    shown = order[firsts]
    worst = []
    for row in shown[np.argsort(-duration[shown], kind="stable")[:_WORST_STEPS]].tolist():
        index = int(np.searchsorted(ends, row, "right"))
        rank = ranks[index]
        own_row = row - int(ends[index]) + len(rank.steps.number)
        holder, time = top_holders(rank).get(own_row), TimeSpent(*spent[row].tolist())
        place = rank.places.get(rank.steps.blocked_at.get(own_row, -1))
        worst.append(SlowStep(rank.rank, int(number[row]), time, holder, place, int(gc[row])))

    def percentiles(values: Ints) -> tuple[float, float]:
        return float(np.percentile(values, 50)), float(np.percentile(values, 99))

    total = max(int(duration.sum()), 1)
    inside = sum(sum(rank.torch_syncs.inside) for rank in ranks)
    early = {step[0] for rank in ranks if rank.start_up for step in rank.start_up.steps}
    return StepStatistics(
        count=len(early.union(distinct.tolist())),
        duration_ns=percentiles(duration),
        gil_wait_ns=percentiles(wait),
        lost_ns=percentiles(lost),
        total_ns=total / len(ranks),
        mean=TimeSpent(*(spent.mean(axis=0)).tolist()),
        gil_share=int(lost.sum()) / total,
        data_share=int(data.sum()) / total,
        gc_share=int(gc.sum()) / total,
        collective_share=inside / total,
        worst=worst,
    )


def _gpu_totals(ranks: list[RankSummary], culprits: list[Culprit]) -> GpuTotals | None:
    idles = {index: rank.gpu for index, rank in enumerate(ranks) if rank.gpu}
    if not idles:
        return None
    by_member = {(index, h): ns for index, idle in idles.items() for h, ns in idle.by_holder}
    by_culprit = [(c, sum(by_member.get(member, 0) for member in c.members)) for c in culprits]
    return GpuTotals(
        sum(idle.span_ns for idle in idles.values()),
        sum(idle.idle_ns for idle in idles.values()),
        sum(idle.during_wait_ns for idle in idles.values()),
        sorted((pair for pair in by_culprit if pair[1] > 0), key=lambda pair: -pair[1]),
    )


def _op_totals(ranks: list[RankSummary]) -> list[OpCost]:
    totals: dict[tuple[str, bool], OpCost] = {}
    for op in (op for rank in ranks for op in rank.ops):
        total = totals.setdefault((op.name, op.is_region), OpCost(op.name, op.is_region, 0, 0, 0))
        total.calls += op.calls
        total.work_ns += op.work_ns
        total.wait_ns += op.wait_ns
    return sorted(totals.values(), key=lambda op: (-op.wait_ns, -op.work_ns, op.name))


def _wait_site_totals(ranks: list[RankSummary]) -> list[WaitSite]:
    totals: dict[object, WaitSite] = {}
    for site in (site for rank in ranks for site in rank.wait_sites):
        key = role_key(site.worker, site.thread), Site(site.stack).frame, site.after_op
        total = totals.setdefault(key, replace(site, waits=0, waited_ns=0))
        total.waits += site.waits
        total.waited_ns += site.waited_ns
        total.thread = common_name((total.thread, site.thread))
        total.worker = common_name((total.worker, site.worker))
    return sorted(totals.values(), key=lambda site: -site.waited_ns)


def _place_totals(ranks: list[RankSummary]) -> list[BlockedPlace]:
    totals: dict[object, BlockedPlace] = {}
    for rank in ranks:
        lives: Counter[object] = Counter()
        for process, thread in ((p, t) for p in rank.processes for t in p.threads if t.is_victim):
            lives[role_key(process.worker, thread.name)] += thread.life_ns
        shares: dict[object, float] = defaultdict(float)
        for place in rank.places.values():
            role = role_key(place.worker, place.thread)
            waker = place.woken_by and thread_role(place.woken_by)
            key = role, waker, Site(place.stack).frame, place.on
            total = totals.setdefault(key, replace(place, blocked_ns=0, indirect_ns=0))
            total.blocked_ns += place.blocked_ns
            total.indirect_ns += place.indirect_ns
            if place.woken_by and total.woken_by:
                total.woken_by = common_name((place.woken_by, total.woken_by))
            shares[key] += place.blocked_ns / (lives[role] or rank.main.counted_ns)
            if shares[key] > total.share:
                total.rank, total.share = rank.rank, min(shares[key], 1)
    return sorted(totals.values(), key=lambda place: -place.blocked_ns)


def _blocking_totals(ranks: list[RankSummary]) -> list[tuple[str, str, float]]:
    totals: Counter[tuple[str, str]] = Counter()
    for holder, waiter, caused in (row for rank in ranks for row in rank.blocking):
        totals[holder, waiter] += round(caused)
    return [(*pair, caused) for pair, caused in totals.most_common()]
