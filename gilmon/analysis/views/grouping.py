"""Groups causes into holders: the threads of one role at one place in the code."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.rows import WeightedSites, part_key, row_key, typical_site
from gilmon.analysis.summary import Holder, Part
from gilmon.analysis.timeline import Causes, Timeline
from gilmon.intervals import (
    Numbering,
    distinct,
    group,
    heaviest,
    max_by,
    rows_by,
    sum_by,
    time_within,
)
from gilmon.model import NOBODY, Floats, Ints

_PARTS_KEPT = 3


def group_causes(timeline: Timeline, causes: Causes, cost: Floats) -> list[tuple[Holder, Ints]]:
    """Returns each holder that cost anything, with the rows of its causes."""
    threads = timeline.threads
    rows = np.flatnonzero(cost > 0)
    causes = causes[cost > 0]
    cost = cost[rows]
    first, pair = group(threads.role[causes.thread], causes.site, causes.kind)
    roles = threads.role[causes.thread[first]].tolist()
    sites = [timeline.sites[site] for site in causes.site[first].tolist()]
    # The collector is one holder, however it held the victims up.
    kind = np.where(timeline.is_gc_site[causes.site[first]], 0, causes.kind[first])
    scopes = threads.process_of[causes.thread[first]], kind
    keys = list(zip(*scopes, map(row_key, roles, sites), strict=True))
    holder = Numbering[Hashable]().of(keys)[pair]
    part = Numbering[Hashable]().of(zip(keys, map(part_key, sites), strict=True))

    failing = {role for role, site in zip(roles, sites, strict=True) if guess.is_failure(site)}
    weighted = list(zip(sites, sum_by(pair, cost, 0).tolist(), strict=True))
    waits = timeline.device.waits
    on_device = time_within(causes, waits, waits.weight) / np.maximum(causes.duration, 1)
    shares = [sum_by(part[pair], cost * c, 0) for c in (causes.fills_interval, on_device)]
    parts = defaultdict(list)
    for some, figures, ns in zip(
        rows_by(part), _hold_figures(causes, part[pair]), np.transpose(shares).tolist(), strict=True
    ):
        own = [weighted[row] for row in some]
        parts[holder[first[some[0]]]].append(_part(own, roles[some[0]] in failing, figures, ns))

    found = []
    for own_rows, (held_ns, longest_ns, holds, _) in zip(
        rows_by(holder), _hold_figures(causes, holder), strict=True
    ):
        culprits = distinct(causes.thread[own_rows])
        # Collections have threads of several roles, and go by the name of the costliest.
        owner = heaviest(causes.thread[own_rows], cost[own_rows])
        ranked = sorted(parts[holder[own_rows[0]]], key=lambda part: -part.cost_ns)
        longest = max(ranked, key=lambda part: part.max_hold_ns)
        row = Holder(
            pid=threads.process(owner).facts.pid,
            worker=threads.worker(owner),
            thread=threads.common_name(culprits[threads.role[culprits] == threads.role[owner]]),
            threads=len(culprits),
            kind=heaviest(causes.kind[own_rows], cost[own_rows]),
            parts=[part for n, part in enumerate(ranked) if n < _PARTS_KEPT or part is longest],
            cost_ns=float(cost[own_rows].sum()),
            held_ns=held_ns,
            max_hold_ns=longest_ns,
            holds=max(round(holds), 1),
        )
        found.append((row, rows[own_rows]))
    return found


def top_cause(timeline: Timeline, causes: Causes, cost: Floats) -> Holder | None:
    holders = (holder for holder, _ in group_causes(timeline, causes, cost))
    return max(holders, key=lambda holder: holder.cost_ns, default=None)


def _hold_figures(causes: Causes, owner: Ints) -> list[list[float]]:
    """Returns for each owner the time held, the longest hold, the holds and those forced out."""
    first, same = group(owner, causes.lane, causes.hold)
    held = sum_by(same, causes.held, 0)
    holds = causes.holds[first]
    count = int(owner.max(initial=-1)) + 1
    longest = np.where(
        causes.longest[first] > 0, causes.longest[first], held / np.maximum(holds, 1)
    )
    # Waiters with lanes of their own may have sat through the same holds, so only the one that sat
    # through the most counts.
    pairs, same = group(owner[first], causes.waiter[first])
    of_pair = owner[first[pairs]]
    is_shared = causes.waiter[first[pairs]] == NOBODY
    totals = [
        sum_by(of_pair, total * is_shared, count) + max_by(of_pair, total * ~is_shared, count)
        for total in (sum_by(same, c, 0) for c in (held, holds, holds * causes.forced_out[first]))
    ]
    totals.insert(1, max_by(owner[first], longest, count))
    return np.stack(totals, axis=1).tolist()  # type: ignore[no-any-return]


def _part(sites: WeightedSites, fails: bool, figures: list[float], costs: list[float]) -> Part:
    whole_ns, on_device_ns = costs
    held_ns, longest_ns, holds, forced_out = figures
    code = [(site, guess.is_check(site, fails), ns) for site, ns in sites if site.cause == "python"]
    return Part(
        site=typical_site(sites),
        cost_ns=sum(ns for _, ns in sites),
        held_ns=held_ns,
        max_hold_ns=longest_ns,
        holds=max(round(holds), 1),
        forced_out=forced_out,
        whole_intervals_ns=whole_ns,
        checking_ns=sum(ns for _, checks, ns in code if checks),
        testing_ns=sum(ns for site, checks, ns in code if checks or guess.only_branches(site)),
        on_device_ns=on_device_ns,
    )
