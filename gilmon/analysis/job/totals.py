"""Adds the ranks' tables up, row by row."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.thread_roles import role_key
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import (
    BlockedPlace,
    OpCost,
    RankSummary,
    WaitSite,
)
from gilmon.sites import Site


@dataclass
class GpuTotals:
    span_ns: int
    idle_ns: int
    during_wait_ns: int
    by_culprit: list[tuple[Culprit, float]]


def gpu_totals(ranks: list[RankSummary], culprits: list[Culprit]) -> GpuTotals | None:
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


def op_totals(ranks: list[RankSummary]) -> list[OpCost]:
    totals: dict[tuple[str, bool], OpCost] = {}
    for op in (op for rank in ranks for op in rank.ops):
        total = totals.setdefault((op.name, op.is_region), OpCost(op.name, op.is_region, 0, 0, 0))
        total.calls += op.calls
        total.work_ns += op.work_ns
        total.wait_ns += op.wait_ns
    return sorted(totals.values(), key=lambda op: (-op.wait_ns, -op.work_ns, op.name))


def wait_site_totals(ranks: list[RankSummary]) -> list[WaitSite]:
    totals: dict[object, WaitSite] = {}
    for site in (site for rank in ranks for site in rank.wait_sites):
        key = role_key(site.worker, site.thread), Site(site.stack).frame, site.after_op
        total = totals.setdefault(key, replace(site, waits=0, waited_ns=0, spinning_ns=0))
        total.waits += site.waits
        total.waited_ns += site.waited_ns
        total.spinning_ns += site.spinning_ns
        total.thread = common_name((total.thread, site.thread))
        total.worker = common_name((total.worker, site.worker))
    return sorted(totals.values(), key=lambda site: -site.waited_ns)


def place_totals(ranks: list[RankSummary]) -> list[BlockedPlace]:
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


def blocking_totals(ranks: list[RankSummary]) -> list[tuple[str, str, float]]:
    totals: Counter[tuple[str, str]] = Counter()
    for holder, waiter, caused in (row for rank in ranks for row in rank.blocking):
        totals[holder, waiter] += round(caused)
    return [(*pair, caused) for pair, caused in totals.most_common()]
