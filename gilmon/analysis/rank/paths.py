"""Walks back from each of the victims' blocks to the threads that they were waiting for.

Threads are numbered as in `Wakes`.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gilmon.activities import Blocked
from gilmon.analysis.rank.wakes import Wakes
from gilmon.intervals import Coverage, Numbering, group, intersect, split, sum_by
from gilmon.model import NOBODY, Blocks, Floats, FoldedBlocks, Ints, Spans

# Through folded blocks every thread may lead to every other. A route is left once it stands for
# less than this share of the time that is being explained.
_LEAST_SHARE = 0.001
NO_ROUTE = -1


class Route(NamedTuple):
    """How a thread comes to be on the path."""

    thread: int
    # The route of the thread that waited for it, or NO_ROUTE if that is the victim.
    parent: int
    depth: int
    victim: int
    place: int  # Where the victim was blocked.
    is_inferred: bool
    # Each thread on the way waited for the next one's work, and none merely for a lock.
    supplies: bool


@dataclass(frozen=True)
class Legs(Spans):
    """Times in which a victim was waiting for a thread that was not itself blocked."""

    route: Ints
    # Where blocks are folded, the chance that this was so.
    weight: Floats

    @property
    def lost(self) -> Floats:
        return self.weight * self.duration

    @classmethod
    def over(cls, spans: Spans, route: Ints | int, weight: Floats) -> "Legs":
        return replace(cls.of(spans.thread, spans.start, spans.end, route), weight=weight)


@dataclass
class Paths:
    routes: list[Route] = field(default_factory=list)
    legs: Legs = field(default_factory=Legs.empty)
    # By route, the length of the victims' blocks whose path took it.
    reach_ns: dict[int, float] = field(default_factory=lambda: defaultdict(float))


def walk(wakes: Wakes, roots: Blocks, places: Ints, shares: Floats) -> Paths:
    """`roots` are the victims' blocks. A folded one lasted only its share of its time."""
    walker = _Walker(wakes)
    order = np.argsort(roots.start, kind="stable")
    order = order[(roots.waker[order] != NOBODY) & (shares[order] > 0)]
    roots, places, shares = roots[order], places[order], shares[order]
    columns = roots.thread, places, roots.waker, roots.start, roots.end - roots.lag
    flags = roots.kind == Blocked.CALLBACK, wakes.await_signals(roots)
    rows = zip(*(column.tolist() for column in (*columns, *flags, shares)), strict=True)
    for victim, place, waker, start, end, is_inferred, supplies, share in rows:
        origin = Route(victim, NO_ROUTE, 0, victim, place, is_inferred, supplies)
        walker.explain(origin, waker, start, end, share)
    return walker.finish()


class _Walker:
    def __init__(self, wakes: Wakes) -> None:
        self._wakes, self._paths, blocks = wakes, Paths(), wakes.blocks
        self._numbers: Numbering[Route] = Numbering()
        self._bounds = np.searchsorted(blocks.thread, np.arange(len(wakes.threads) + 1)).tolist()
        self._starts, self._ends = blocks.start.tolist(), blocks.end.tolist()
        self._posts, self._wakers = (blocks.end - blocks.lag).tolist(), blocks.waker.tolist()
        self._signals = wakes.await_signals(blocks).tolist()
        self._kinds = blocks.kind.tolist()
        # A victim's own waits are direct, and count as that.
        self._ends_path = [*(wakes.victims | wakes.hidden).tolist(), True]
        self._births = [*(thread.start for thread in wakes.threads), 0]
        self._callers = _native_namesakes(wakes)
        # By block and time, how far back a path has gone from there. So none is walked twice.
        self._walked: dict[tuple[int, int], int] = {}
        self._legs: list[tuple[int, int, int, int]] = []
        self._weighted: list[tuple[int, int, int, int, float]] = []

    def _route(self, thread: int, parent: Route, inferred: bool, supplies: bool) -> int:
        route = parent._replace(
            thread=thread,
            parent=self._numbers.number(parent) if parent.depth else NO_ROUTE,
            depth=parent.depth + 1,
            is_inferred=parent.is_inferred or inferred,
            supplies=parent.supplies and supplies,
        )
        if (number := self._numbers.number(route)) == len(self._paths.routes):
            self._paths.routes.append(route)
        return number

    def explain(self, origin: Route, waker: int, start: int, end: int, share: float) -> None:
        # A thread that comes up again keeps its route, so that a route has no loops.
        routes: dict[int, int] = {}
        wakers = self._callers.get(waker, [waker]) if origin.is_inferred else [waker]
        pending = [(thread, start, end, origin, False, True) for thread in wakers]
        while pending:
            thread, since, until, parent, inferred, supplies = pending.pop()
            if until <= since or self._ends_path[thread]:
                continue
            if thread not in routes:
                routes[thread] = self._route(thread, parent, inferred, supplies)
                self._paths.reach_ns[routes[thread]] += share * (end - start)
            if share < 1:
                self._weighted.append((thread, since, until, routes[thread], share))
            else:
                pending += self._go_back(thread, since, until, routes[thread])

    def _go_back(
        self, thread: int, since: int, until: int, route: int
    ) -> list[tuple[int, int, int, Route, bool, bool]]:
        """Notes the thread's own legs in this time, and returns whom it was waiting for."""
        first, last = self._bounds[thread : thread + 2]
        awaited = []
        while until > since:
            row = bisect_left(self._starts, until, first, last) - 1
            resumed = max(self._ends[row], since) if row >= first else since
            if resumed < until:
                self._legs.append((thread, resumed, until, route))
            if resumed == since:
                break
            woken, waker = min(self._posts[row], until), self._wakers[row]
            until = max(self._starts[row], since)
            if (reached := self._walked.get((row, woken))) is not None:
                until = min(until, reached)
            elif waker != NOBODY:
                # What a thread did before it had to wait for another's work did not matter: it
                # would only have waited longer. A lock, though, it might have found free.
                if self._signals[row]:
                    until = min(until, max(self._births[waker], since))
                inferred = self._kinds[row] == Blocked.CALLBACK
                parent = self._paths.routes[route]
                awaited.append((waker, until, woken, parent, inferred, self._signals[row]))
            self._walked[row, woken] = min(since, until if reached is None else reached)
        return awaited

    def finish(self) -> Paths:
        exact = Legs.of(*np.array(self._legs, np.int64).reshape(-1, 4).T, weight=1)
        *columns, weight = zip(*self._weighted, strict=True) if self._weighted else [()] * 5
        legs = Legs.join([exact, replace(Legs.of(*columns), weight=np.array(weight))])
        self._paths.legs = self._spread(replace(legs, weight=legs.weight.astype(np.float64)))
        return self._paths

    def _spread(self, legs: Legs) -> Legs:
        """Goes on through the blocks whose times are known only as a share of a stretch."""
        wakes, folded = self._wakes, self._wakes.folded
        folded = folded[folded.kind != Blocked.ASLEEP]
        if not len(folded) or not len(legs):
            return legs
        count, routes = len(wakes.threads), self._paths.routes
        brief, whole = (
            split(folded, folded.thread, count),
            split(wakes.blocks, wakes.blocks.thread, count),
        )
        least_ns = _LEAST_SHARE * legs.lost.sum()
        mass = sum_by(legs.route, legs.lost, len(routes))
        done = [legs[mass[legs.route] < least_ns]]
        legs = legs[mass[legs.route] >= least_ns]
        pending = [own for own in split(legs, legs.route, len(routes)) if len(own)]
        while pending:
            own = pending.pop()
            route = routes[own.route[0]]
            blocks, downstream = brief[route.thread], self._downstream(route)
            # The thread cannot have been waiting for those that were waiting for it.
            idle = blocks[np.isin(blocks.waker, downstream)]
            idle_share = Coverage.weighted((idle, idle.density)).within(own) / own.duration
            odds = 1 / np.maximum(1 - idle_share, _LEAST_SHARE)
            done.append(replace(own, weight=np.minimum(own.weight * odds, 1)))
            unwalked = whole[route.thread] if own.weight.min() < 1 else Blocks.empty()
            unwalked = FoldedBlocks.of(**vars(unwalked), count=1, blocked=unwalked.duration)
            for table in (blocks, unwalked):
                leads_on = (table.waker != NOBODY) & ~np.isin(table.waker, downstream)
                pending += self._onward(own, odds, table[leads_on], route, least_ns)
        return Legs.join(done)

    def _downstream(self, route: Route) -> list[int]:
        threads = [route.victim, route.thread]
        while route.parent != NO_ROUTE:
            route = self._paths.routes[route.parent]
            threads.append(route.thread)
        return threads

    def _onward(
        self, legs: Legs, odds: Floats, blocks: FoldedBlocks, route: Route, least_ns: float
    ) -> list[Legs]:
        onward = []
        for waker in np.flatnonzero(sum_by(blocks.waker, blocks.blocked, 0) >= least_ns).tolist():
            own = blocks[blocks.waker == waker]
            first, stretch = group(own.start)
            density = np.minimum(sum_by(stretch, own.density, len(first)), 1)
            pieces, rows, window = intersect(legs, own[first])
            weight = pieces.weight * np.minimum(density[window] * odds[rows], 1)
            mass = float((weight * pieces.duration).sum())
            if mass >= max(least_ns, 1) and not self._ends_path[waker]:
                inferred = bool((own.kind == Blocked.CALLBACK).all())
                number = self._route(
                    waker, route, inferred, bool(self._wakes.await_signals(own).all())
                )
                self._paths.reach_ns[number] += float(legs.lost.sum())
                spans = Spans.of(waker, pieces.start, pieces.end)
                onward.append(Legs.over(spans, number, weight)[(weight > 0) & (spans.duration > 0)])
        return onward


def _native_namesakes(wakes: Wakes) -> dict[int, list[int]]:
    """A library hands its callbacks to whichever of its threads is free."""
    blocks = Blocks.join([wakes.blocks, wakes.folded])
    callers = np.unique(blocks.waker[(blocks.kind == Blocked.CALLBACK) & (blocks.waker != NOBODY)])
    by_role = defaultdict(list)
    for thread in callers.tolist():
        by_role[wakes.role[thread]].append(thread)
    # Threads that live for one call each are no pool.
    return {thread: pool for pool in by_role.values() if len(pool) <= 16 for thread in pool}
