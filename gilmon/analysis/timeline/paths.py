"""Walks back from each of the victims' blocks to the threads that they were waiting for."""

import functools
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import thread_role
from gilmon.analysis.timeline import kinds
from gilmon.analysis.timeline.kinds import Evidence, Needs
from gilmon.analysis.timeline.stalls import Stalls, Weighted
from gilmon.analysis.timeline.timeline import Timeline
from gilmon.intervals import Numbering, gaps, group, intersect, max_by, split, sum_by, union
from gilmon.model import NOBODY, Floats, Ints, Spans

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
    place: int
    is_inferred: bool
    is_suspected: bool
    # Each thread on the way may have waited for the next one's work, and not just for its turn.
    supplies: bool


class Supplier(NamedTuple):
    """Threads of one role whose work the victims regularly wait for at one place."""

    place: int
    threads: Ints


@dataclass(frozen=True)
class PlacedBlocks(Stalls):
    # Blocks have the same place if they are of one role, line and kind, and wait for one role.
    place: Ints


@dataclass(frozen=True)
class Awaited(Weighted):
    """Times in which a victim was waiting for a thread that was not itself blocked. Where blocks
    are folded, the weight is the chance that this was so."""

    route: Ints


class Paths:
    def __init__(self, timeline: Timeline, steps: Spans) -> None:
        self.timeline = timeline
        blocks = timeline.blocks[timeline.threads.victims[timeline.blocks.thread]]
        roles = np.append(timeline.threads.role, NOBODY)
        first, same = group(roles[blocks.thread], blocks.site, roles[blocks.waker], blocks.kind)
        place = Numbering[Hashable]().of(self._place(blocks[row : row + 1]) for row in first)[same]
        self.places = int(place.max(initial=-1)) + 1
        is_loader = [guess.is_other_loader(site.stack) for site in timeline.sites]
        self.is_other_loader = max_by(place, np.array(is_loader)[blocks.site], self.places)
        # These are the victims' blocks, and the roots of the paths are those in the steps.
        self.blocks = PlacedBlocks(**vars(blocks), place=place).during(gaps(timeline.left_out[0]))
        self.roots = self.blocks.during(union(steps)) if len(steps) else self.blocks
        walker = _Walker(timeline)
        # The second has the work that a victim came to wait for, from before it was blocked.
        self.awaited, self.awaited_later = walker.walk(self.roots)
        self.routes = walker.routes
        self.suppliers = self._suppliers(walker.reach_ns)

    def _place(self, block: Stalls) -> Hashable:
        threads = self.timeline.threads
        waker = block.waker[0]
        whom: object = NOBODY if waker == NOBODY else threads.role[waker]
        if block.kind[0] == kinds.WORKER and waker != NOBODY:
            whom = thread_role(threads.process(waker).facts.name)
        line = self.timeline.sites[block.site[0]].line
        return threads.role[block.thread[0]], line, whom, block.kind[0]

    def _suppliers(self, reach_ns: dict[int, float]) -> list[Supplier]:
        threads = self.timeline.threads
        members: dict[tuple[int, int, int], set[int]] = defaultdict(set)
        reached_ns: dict[tuple[int, int, int], float] = defaultdict(float)
        for number, route in enumerate(self.routes):
            depth, thread = route.depth, route.thread
            # A worker's other threads only pass its batches on.
            if worker := threads.process_of[thread]:
                depth, thread = 0, threads.main_thread(worker)
            if route.supplies and reach_ns[number]:
                members[route.place, depth, threads.role[thread]].add(thread)
                reached_ns[route.place, depth, threads.role[thread]] += reach_ns[number]
        blocked_ns = sum_by(self.roots.place, self.roots.ns, self.places)
        return [
            Supplier(key[0], np.array(sorted(some)))
            for key, some in members.items()
            if reached_ns[key] >= guess.SUPPLYING_SHARE * blocked_ns[key[0]]
            and some.isdisjoint(self.timeline.listeners.tolist())
        ]


def hops(routes: list[Route], route: int) -> Iterator[int]:
    """Yields the route and those that it leads on from, towards the victim."""
    while route != NO_ROUTE:
        yield route
        route = routes[route].parent


# A thread, the time in which it was awaited, the route so far, and the kind of block that awaits.
_Lead = tuple[int, int, int, Route, int]


class _Walker:
    def __init__(self, timeline: Timeline) -> None:
        self._threads = threads = timeline.threads
        self._numbers: Numbering[Route] = Numbering()
        self.routes: list[Route] = []
        self._route = functools.cache(self._new_route)
        # By route, this is the length of the victims' blocks whose path took it.
        self.reach_ns: dict[int, float] = defaultdict(float)
        self._blocks = timeline.blocks[~timeline.blocks.are(Evidence.SAMPLED)]
        whole = self._blocks[self._blocks.is_folded == 0]
        whole = whole[np.lexsort((whole.start, whole.thread))]
        self._bounds = np.searchsorted(whole.thread, np.arange(len(threads) + 1)).tolist()
        self._starts = whole.start.data
        self._ends = whole.end.data
        self._posts = (whole.end - whole.lag).data
        self._wakers = whole.waker.data
        self._kinds = whole.kind.data
        # A victim's own waits are direct, and count as that.
        self._ends_path = [*(threads.victims | threads.hidden).tolist(), True]
        self._stand_ins = _callback_pools(timeline)
        # By block and time, this is how far back a path has gone. So none is walked twice.
        self._walked: dict[tuple[int, int], int] = {}
        # These have the thread, start, end and route of each row of the result, and its weight.
        self._found = array("q")
        self._weights = array("d")

    def walk(self, roots: PlacedBlocks) -> tuple[Awaited, Awaited]:
        roots = roots[(roots.waker != NOBODY) & (roots.weight > 0)]
        roots = roots[np.argsort(roots.start, kind="stable")]
        woken = roots.end - roots.lag
        looks_back = roots.are(Needs.RESULT) & (roots.is_folded == 0)
        columns = roots.thread, roots.place, roots.waker, roots.start, woken, roots.kind
        # A result may have been under way since the victim last got one at this place.
        last_woken: dict[tuple[int, int], int] = {}
        rows = array("q", [0])
        for victim, place, waker, start, end, kind, share, may_look_back in zip(
            *(column.data for column in (*columns, roots.weight, looks_back)), strict=True
        ):
            origin = Route(victim, NO_ROUTE, 0, victim, place, False, False, True)
            wakers = self._stand_ins.get(waker, [waker]) if kind == kinds.CALLBACK else [waker]
            since = min(last_woken.get((victim, place), start), start) if may_look_back else start
            last_woken[victim, place] = end
            self._explain([(thread, since, end, origin, kind) for thread in wakers], start, share)
            rows.append(len(self._weights))
        *spans, route = np.reshape(self._found, (-1, 4)).T
        found = Awaited.of(*spans, self._weights, route)
        blocked_from = np.repeat(roots.start, np.diff(rows))
        during = replace(found, start=np.maximum(found.start, blocked_from))
        before = replace(found, end=np.minimum(found.end, blocked_from))
        return self._spread(during[during.duration > 0]), before[before.duration > 0]

    def _new_route(self, thread: int, parent: Route, kind: int) -> int:
        route = parent._replace(
            thread=thread,
            parent=self._numbers.number(parent) if parent.depth else NO_ROUTE,
            depth=parent.depth + 1,
            is_inferred=parent.is_inferred or kinds.KINDS[kind].evidence is Evidence.INFERRED,
            is_suspected=parent.is_suspected or kinds.KINDS[kind].evidence is Evidence.SUSPECTED,
            supplies=parent.supplies and kinds.KINDS[kind].needs is not Needs.TURN,
        )
        if (number := self._numbers.number(route)) == len(self.routes):
            self.routes.append(route)
        return number

    def _explain(self, pending: list[_Lead], blocked_from: int, share: float) -> None:
        blocked_ns = share * (pending[0][2] - blocked_from)
        # A thread that comes up again keeps its route, so that a route has no loops.
        routes: dict[int, int] = {}
        while pending:
            thread, since, until, parent, kind = pending.pop()
            if until <= since or self._ends_path[thread]:
                continue
            if thread not in routes:
                routes[thread] = self._route(thread, parent, kind)
                self.reach_ns[routes[thread]] += blocked_ns * (until > blocked_from)
            # Nothing says when in the block a suspect was done, so there is no end to go back from.
            if share < 1 or kind == kinds.SUSPECTED:
                self._found.extend((thread, since, until, routes[thread]))
                self._weights.append(share)
            else:
                pending += self._go_back(thread, since, until, routes[thread])

    def _go_back(self, thread: int, since: int, until: int, route: int) -> Iterator[_Lead]:
        """Notes when the thread was not blocked in this time, and yields whom it waited for."""
        first, last = self._bounds[thread : thread + 2]
        while until > since:
            row = bisect_left(self._starts, until, first, last) - 1
            resumed = max(self._ends[row], since) if row >= first else since
            if resumed < until:
                self._found.extend((thread, resumed, until, route))
                self._weights.append(1)
            if resumed == since:
                break
            woken = min(self._posts[row], until)
            until = max(self._starts[row], since)
            if (reached := self._walked.get((row, woken))) is not None:
                until = min(until, reached)
            elif (waker := self._wakers[row]) != NOBODY:
                # What a thread did before it had to wait for another's work did not matter: it
                # would only have waited longer. A lock, though, it might have found free.
                if kinds.KINDS[self._kinds[row]].needs is Needs.RESULT:
                    until = min(until, max(self._threads.all[waker].start, since))
                yield waker, until, woken, self.routes[route], self._kinds[row]
            self._walked[row, woken] = min(since, until if reached is None else reached)

    def _spread(self, awaited: Awaited) -> Awaited:
        """Goes on through the blocks whose times are known only as a share of a stretch."""
        if not self._blocks.is_folded.any() or not len(awaited):
            return awaited
        blocks_of = split(self._blocks, self._blocks.thread, len(self._threads))
        least_ns = _LEAST_SHARE * awaited.ns.sum()
        is_minor = sum_by(awaited.route, awaited.ns, 0)[awaited.route] < least_ns
        done = [awaited[is_minor]]
        major = awaited[~is_minor]
        pending = [own for own in split(major, major.route, len(self.routes)) if len(own)]
        while pending:
            own = pending.pop()
            route = self.routes[own.route[0]]
            blocks = blocks_of[route.thread]
            # The thread cannot have been waiting for those that were waiting for it.
            behind = [self.routes[hop].thread for hop in hops(self.routes, own.route[0])]
            is_idle = np.isin(blocks.waker, [route.victim, *behind])
            is_folded = blocks.is_folded == 1
            idle_share = blocks[is_idle & is_folded].coverage().within(own) / own.duration
            odds = 1 / np.maximum(1 - idle_share, _LEAST_SHARE)
            done.append(replace(own, weight=np.minimum(own.weight * odds, 1)))
            # Whole blocks have been walked already, unless a folded one led here.
            for some in (is_folded, ~is_folded & (own.weight.min() < 1)):
                onward = blocks[some & (blocks.waker != NOBODY) & ~is_idle]
                pending += self._onward(own, odds, onward, least_ns)
        return Awaited.join(done)

    def _onward(
        self, awaited: Awaited, odds: Floats, blocks: Stalls, least_ns: float
    ) -> Iterator[Awaited]:
        for waker in np.flatnonzero(sum_by(blocks.waker, blocks.ns, 0) >= least_ns).tolist():
            own = blocks[blocks.waker == waker]
            first, stretch = group(own.start)
            density = np.minimum(sum_by(stretch, own.weight, len(first)), 1)
            pieces, rows, window = intersect(awaited, own[first])
            weight = pieces.weight * np.minimum(density[window] * odds[rows], 1)
            if weight @ pieces.duration >= max(least_ns, 1) and not self._ends_path[waker]:
                kind = int(sum_by(own.kind, own.ns, 0).argmax())
                route = self._route(waker, self.routes[awaited.route[0]], kind)
                self.reach_ns[route] += float(awaited.ns.sum())
                onward = Awaited.of(waker, pieces.start, pieces.end, weight, route)
                yield onward[onward.ns > 0]


def _callback_pools(timeline: Timeline) -> dict[int, list[int]]:
    """A library hands its callbacks to whichever of its threads is free."""
    wakes = timeline.wakes
    by_role = defaultdict(list)
    for thread in np.unique(wakes.waker[wakes.kind == kinds.CALLBACK]).tolist():
        by_role[timeline.threads.role[thread]].append(thread)
    pools = [pool for pool in by_role.values() if len(pool) <= guess.LARGEST_CALLBACK_POOL]
    return {thread: pool for pool in pools for thread in pool}
