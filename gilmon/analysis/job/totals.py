"""Adds the ranks' tables up, row by row."""

from collections import Counter
from collections.abc import Hashable

from msgspec.structs import replace

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.roles import common_name, role_key, thread_role
from gilmon.analysis.rows import grouped, summed
from gilmon.analysis.summary import BlockedPlace, GpuIdle, OpCost, RankSummary, WaitSite
from gilmon.sites import Site


def gpu(ranks: list[RankSummary], culprits: list[Culprit]) -> GpuIdle | None:
    if not (idles := [rank.gpu for rank in ranks if rank.gpu]):
        return None
    by_holder = {r.holders[h]: ns for r in ranks if r.gpu for h, ns in r.gpu.by_holder}
    idle_ns = enumerate(sum(by_holder.get(h, 0) for h in culprit.holders) for culprit in culprits)
    ranked = sorted((pair for pair in idle_ns if pair[1] > 0), key=lambda pair: -pair[1])
    return replace(summed(idles, "span_ns", "idle_ns", "during_wait_ns"), by_holder=ranked)


def ops(ranks: list[RankSummary]) -> list[OpCost]:
    alike = grouped((op for rank in ranks for op in rank.ops), lambda op: (op.name, op.is_region))
    totals = (summed(some, "calls", "work_ns", "wait_ns") for some in alike)
    return sorted(totals, key=lambda op: (-op.wait_ns, -op.work_ns, op.name))


def wait_sites(ranks: list[RankSummary]) -> list[WaitSite]:
    totals = []
    for sites in grouped(
        (site for rank in ranks for site in rank.wait_sites),
        lambda site: (role_key(site.worker, site.thread), Site(site.stack).frame, site.after_op),
    ):
        totals.append(total := summed(sites, "waits", "waited_ns", "spinning_ns"))
        total.thread = common_name(site.thread for site in sites)
        total.worker = common_name(site.worker for site in sites)
    return sorted(totals, key=lambda site: -site.waited_ns)


def places(ranks: list[RankSummary]) -> list[BlockedPlace]:
    def key(place: BlockedPlace) -> Hashable:
        waker = place.woken_by and thread_role(place.woken_by)
        return role_key(place.worker, place.thread), waker, Site(place.stack).frame, place.kind

    def total(some: list[BlockedPlace]) -> BlockedPlace:
        wakers = [place.woken_by for place in some if place.woken_by]
        row = summed(some, "blocked_ns", "indirect_ns")
        row.woken_by = common_name(wakers) if wakers else None
        return row

    rows = []
    for rank in ranks:
        lives: Counter[Hashable] = Counter()
        for process, thread in ((p, t) for p in rank.processes for t in p.threads if t.is_victim):
            lives[role_key(process.worker, thread.name)] += thread.life_ns
        for row in map(total, grouped(rank.places.values(), key)):
            life_ns = lives[role_key(row.worker, row.thread)] or rank.main.counted_ns
            rows.append(replace(row, rank=rank.rank, share=min(row.blocked_ns / life_ns, 1)))
    # A total is named after its first row, which is to be the rank with the largest share.
    alike = grouped(sorted(rows, key=lambda place: -place.share), key)
    return sorted(map(total, alike), key=lambda place: -place.blocked_ns)
