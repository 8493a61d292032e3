"""The holders that cost the victims time, the way by which they did, and what fixes them."""

import functools
import itertools
from collections import defaultdict

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import common_name
from gilmon.analysis.rows import Fix, fix_of, grouped
from gilmon.analysis.summary import Chain, Holder
from gilmon.analysis.timeline import Costs, Needs, Paths, Timeline, kinds
from gilmon.analysis.timeline.paths import NO_ROUTE, hops
from gilmon.analysis.views.grouping import group_causes
from gilmon.intervals import distinct, heaviest, most_at_once, sum_by
from gilmon.model import Floats, Ints
from gilmon.sites import Frame, user_calls

# `via` leaves out the rarest routes, up to this share of a holder's indirect wait.
_RARE_SHARE = 0.05


def find_holders(costs: Costs) -> tuple[list[Holder], Ints]:
    """Also returns the holder of each of the timeline's causes, or -1 if it cost nothing."""
    timeline = costs.timeline
    threads = costs.threads
    holds = timeline.holds
    causes = timeline.causes
    most_held, most_holds = (
        sum_by(holds.thread, c, len(threads)) for c in (holds.held, holds.count)
    )
    queued_share = _without_a_core(timeline, most_held)
    route = costs.indirect_waits.route_of(causes)
    habits = functools.cache(functools.partial(_habits, timeline))
    hidden, _ = costs.on_the_device(costs.victim_waits, costs.victim_delays)
    holders: list[Holder] = []
    of_cause = np.full(len(causes), -1)
    for holder, rows in group_causes(timeline, causes, costs.total):
        of_cause[rows] = len(holders)
        holders.append(holder)
        # A hold counts twice if waits of two lanes sat through it.
        culprits = distinct(causes.thread[rows])
        if holder.kind == kinds.GIL:
            holder.held_ns = min(holder.held_ns, float(most_held[culprits].sum()))
            holder.holds = min(holder.holds, int(most_holds[culprits].sum()))
        through = rows[costs.indirect[rows] > 0]
        holder.indirect_ns = float(costs.indirect[through].sum())
        holder.delay_ns = float(costs.delayed[rows].sum())
        holder.hidden_ns = float(hidden[rows].sum())
        holder.queued_share = float(queued_share[culprits].min())
        holder.chain = _chain(costs.paths, route[through], costs.indirect[through])
        holder.fix = fix_of(holder.site, *habits(threads.role[culprits[0]]))

    for number, holder in enumerate(holders):
        if holder.site.is_collector and not holder.site.is_import:
            rows = np.flatnonzero(of_cause == number)
            holder.fix = _fix_of_collections(costs, holder, rows, holders)
    fixes = grouped(holders, lambda holder: holder.fix_key)
    fixes.sort(key=lambda some: -sum(holder.cost_ns for holder in some))
    for number, some in enumerate(fixes):
        for holder in some:
            holder.fix_number = number
    return holders, of_cause


def _fix_of_collections(costs: Costs, collector: Holder, rows: Ints, holders: list[Holder]) -> Fix:
    """Collections come as objects are made. If one line sets nearly all of them off, and is costly
    in itself too, then they go with its fix."""
    timeline = costs.timeline
    by_site = sum_by(timeline.causes.site[rows], costs.total[rows], 0)
    by_line: dict[object, float] = defaultdict(float)
    for site in np.flatnonzero(by_site).tolist():
        by_line[timeline.sites[site].line] += by_site[site]
    for holder in holders:
        is_beside = (holder.pid, holder.thread) == (collector.pid, collector.thread)
        own_ns, set_off_ns = holder.cost_ns, by_line.get(holder.site.line, 0)
        if (
            is_beside
            and holder.fix.function
            and guess.makes_the_garbage(own_ns, set_off_ns, collector.cost_ns)
        ):
            return holder.fix
    return collector.fix


def _without_a_core(timeline: Timeline, held_ns: Floats) -> Floats:
    """Returns the least share of each thread's holds in which it was ready to run and had no core:
    what neither its time on a CPU nor its sleeps with the GIL held can fill."""
    causes = timeline.causes
    is_asleep = np.array([site.cause in ("blocked", "unknown") for site in timeline.sites])
    sampled, asleep = (
        sum_by(causes.thread, causes.held * some, len(held_ns))
        for some in (1, is_asleep[causes.site])
    )
    awake_ns = held_ns * (1 - asleep / np.maximum(sampled, 1))
    queued_ns = [thread.run_queue_ns for thread in timeline.threads.all]
    return np.clip(awake_ns - timeline.cpu_ns, 0, queued_ns) / np.maximum(held_ns, 1)


def _habits(timeline: Timeline, role: int) -> tuple[list[Frame], bool]:
    """Finds the outermost place at which the threads of a role rest time and again, and whether
    they come and go."""
    threads = timeline.threads
    blocks = timeline.blocks
    rests = blocks[(threads.role[blocks.thread] == role) & ~blocks.are(Needs.TURN)]
    stacks = (
        timeline.sites[s].stack for s in np.flatnonzero(sum_by(rests.site, rests.count, 0) > 1)
    )
    rest = min((user_calls(stack)[0] for stack in stacks if stack), key=len, default=[])
    lives = threads.lives[(threads.role == role) & (threads.lives.duration > 0)]
    return rest, most_at_once(lives) < len(lives)


def _chain(paths: Paths, routes: Ints, caused: Floats) -> Chain | None:
    """Describes the routes by which a holder caused these indirect waits."""
    if not (known := routes != NO_ROUTE).any():
        return None
    threads = paths.timeline.threads
    totals = sum_by(routes[known], caused[known], 0)
    order = np.argsort(-totals, kind="stable")
    usual = order[np.cumsum(totals[order]) - totals[order] < (1 - _RARE_SHARE) * totals.sum()]

    def station(route: int) -> tuple[int, int]:
        """Threads stand in for one another if they have one role and are equally far along."""
        return paths.routes[route].depth, threads.role[paths.routes[route].thread]

    names: dict[tuple[int, int], set[str]] = defaultdict(set)
    seen: set[int] = set()
    for number in usual.tolist():
        for hop in itertools.takewhile(lambda hop: hop not in seen, hops(paths.routes, number)):
            seen.add(hop)
            names[station(hop)].add(threads.name(paths.routes[hop].thread))
    places = np.array([paths.routes[number].place for number in usual])
    main = int(usual[places == heaviest(places, totals[usual])][0])
    return Chain(
        via=list(dict.fromkeys(common_name(names[key]) for key in sorted(names, reverse=True))),
        threads=[common_name(names[station(hop)]) for hop in hops(paths.routes, main)],
        is_inferred=paths.routes[main].is_inferred or paths.routes[main].is_suspected,
        is_suspected=paths.routes[main].is_suspected,
        place=paths.routes[main].place,
    )
