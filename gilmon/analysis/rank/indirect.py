"""The GIL waits that lay on the victims' paths, and whose holds they were."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.paths import NO_ROUTE, Legs, walk
from gilmon.analysis.rank.places import PlacedBlocks, Places
from gilmon.analysis.rank.slack import discount
from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.rank.workloads import Workloads
from gilmon.analysis.roles import common_name
from gilmon.analysis.summary import Detour
from gilmon.intervals import (
    Coverage,
    EndToEnd,
    following,
    gaps,
    group,
    intersect,
    max_by,
    sum_by,
    union,
)
from gilmon.model import NOBODY, Floats, Ints, Spans

# `via` leaves out the rarest routes, up to this share of a holder's indirect wait.
_RARE_SHARE = 0.05
_LEAST_REST = 0.05


@dataclass
class Charges:
    """What one process's holds cost the victims indirectly."""

    # The pieces of its whole waits that were on a path.
    waits: Legs
    waiting: Coverage
    # For each piece of its blame and then each row of its folded blame: the cost, and its route.
    caused: Floats
    route: Ints


class Indirect:
    """Threads are numbered as in `wakes`."""

    def __init__(self, contentions: list[Contention], steps: Spans) -> None:
        self.wakes = wakes = Wakes(contentions)
        self.places, self.workloads = Places(wakes), Workloads(wakes)
        self.roots = self.places.blocks.during(union(steps)) if len(steps) else self.places.blocks
        self._running = _running_victim(wakes, self.roots)
        paths = walk(wakes, self.roots, self.roots.place, self.roots.share)
        self.routes, self.suppliers = paths.routes, self.workloads.suppliers(paths, self.roots)
        self._victim = np.array([route.victim for route in self.routes], np.int64)
        self._place = np.array([route.place for route in self.routes], np.int64)

        layout, waits = _LegsEndToEnd(paths.legs, len(wakes.threads)), self._whole_waits()
        resting = self._resting_share()
        whole, _ = layout.on_legs(waits, np.ones(len(waits)), waits.duration, 1 / resting)
        stretches, waited, stretch_of_blame = self._folded_stretches()
        # Folded waits lie in the time in which the thread was not blocked, nor the victim running.
        awake = resting * stretches.duration * (1 - layout.share_covered(stretches, wakes.blocks))
        brief, stretch = layout.on_legs(stretches, waited / np.maximum(awake, waited + 1), waited)
        scale, self.pace = discount(
            wakes, self.workloads, steps, self.routes, Legs.join([whole, brief])
        )
        whole, brief = (replace(p, weight=p.weight * scale[p.route]) for p in (whole, brief))
        # Each stands for `weight` of its duration.
        self.waits = Legs.join([whole, brief])

        self._kept_ns, self._longest_ns = np.zeros((2, len(wakes.threads)))
        on_path = sum_by(stretch, brief.lost, len(stretches)) / np.maximum(waited, 1)
        self.charges = [
            self._charge(index, whole, brief, on_path[rows])
            for index, rows in enumerate(stretch_of_blame)
        ]
        self._lost_ns = sum_by(self.victim_of(self.waits), self.waits.lost, len(wakes.threads))

    def place_of(self, waits: Legs) -> Ints:
        return self._place[waits.route]

    def victim_of(self, waits: Legs) -> Ints:
        return self._victim[waits.route]

    def by_place(self, waits: Legs) -> Floats:
        return sum_by(self.place_of(waits), waits.lost, self.places.count)

    def losses(self, process: int) -> dict[str, Floats]:
        """For each of its threads, by their names in a thread's summary."""
        own = slice(*self.wakes.first[process : process + 2])
        return {
            "indirect_ns": self._lost_ns[own],
            "indirect_kept_ns": self._kept_ns[own],
            "longest_indirect_ns": self._longest_ns[own],
        }

    def _resting_share(self) -> float:
        """How much of the time the running victim did not hold the GIL."""
        if self._running == NOBODY:
            return 1
        holds, when = self.wakes.contentions[0].process.holds, union(self.roots)
        holds = holds[holds.thread == self._running]
        whole = Spans.of(0, when.start[:1], when.end[-1])
        held = Coverage.weighted((holds, holds.density)).within(whole)
        return max(1 - float(held[0] / max(whole.duration[0], 1)), _LEAST_REST)

    def _whole_waits(self) -> Spans:
        if self._running == NOBODY:
            return self.wakes.waits
        waits, blame = self.wakes.waits, self.wakes.contentions[0].process.blame
        is_main = self.wakes.process_of[waits.thread] == 0
        elsewhen = gaps(blame[blame.thread == self._running])
        return Spans.join([intersect(waits[is_main], elsewhen)[0], waits[~is_main]])

    def _folded_stretches(self) -> tuple[Spans, Floats, list[Ints]]:
        """Each stretch of folded waits; its wait; and for each process the stretch of each row of
        its folded blame."""
        wakes, contentions = self.wakes, self.wakes.contentions
        blame = [wakes.numbered(c.folded_blame, i) for i, c in enumerate(contentions)]
        rows = Spans.join([wakes.folded_waits, *blame])
        first, stretch = group(rows.thread, rows.start)
        waited = wakes.folded_waits.waited
        of_blame = np.split(stretch[len(waited) :], np.cumsum([len(some) for some in blame])[:-1])
        total = sum_by(stretch[: len(waited)], waited, len(first))
        total -= sum_by(
            of_blame[0], blame[0].caused * (blame[0].holder == self._running), len(first)
        )
        return rows[first], np.maximum(total, 0), of_blame

    def _charge(self, index: int, whole: Legs, brief: Legs, on_path: Floats) -> Charges:
        """`on_path` is the share of each row of the process's folded blame."""
        wakes, contention = self.wakes, self.wakes.contentions[index]
        whole, brief = (p[wakes.process_of[p.thread] == index].by_start() for p in (whole, brief))
        blame, folded = contention.process.blame, wakes.numbered(contention.folded_blame, index)
        waiting = Coverage.weighted((whole, whole.weight))
        if not len(whole) and not len(brief):
            rows = len(blame) + len(folded)
            return Charges(whole, waiting, np.zeros(rows), np.full(rows, NO_ROUTE))
        is_others = folded.holder + wakes.first[index] != self._running
        folded_caused = folded.caused * np.minimum(on_path, 1) * is_others
        route = np.append(whole.route, NO_ROUTE)[np.searchsorted(whole.start, blame.end) - 1]
        piece = following(brief, folded.thread, folded.start)
        folded_route = np.append(brief.route, NO_ROUTE)[piece]

        kept, count = whole.weight * contention.held_during(whole), len(wakes.threads)
        self._kept_ns += sum_by(self.victim_of(whole), kept, count)
        self._kept_ns += sum_by(self._victim[folded_route], folded_caused, count)
        self._longest_ns = np.maximum(self._longest_ns, max_by(self.victim_of(whole), kept, count))
        longest = max_by(
            self._victim[folded_route], np.minimum(folded_caused, folded.longest), count
        )
        self._longest_ns = np.maximum(self._longest_ns, longest)
        caused: Floats = np.append(
            np.maximum(waiting.within(blame), 0) * blame.density, folded_caused
        )
        return Charges(whole, waiting, caused, np.append(route, folded_route))

    def detour(self, routes: Ints, caused: Floats) -> Detour | None:
        """For a holder that caused these waits, by these routes."""
        if not (known := routes != NO_ROUTE).any():
            return None
        first, same = group(routes[known])
        totals = sum_by(same, caused[known], len(first))
        order = np.argsort(-totals, kind="stable")
        order = order[np.cumsum(totals[order]) - totals[order] < (1 - _RARE_SHARE) * totals.sum()]
        usual = routes[known][first[order]].tolist()
        names: dict[tuple[int, int], set[str]] = defaultdict(set)
        seen: set[int] = set()
        for number in usual:
            for hop in itertools.takewhile(lambda hop: hop not in seen, self._hops(number)):
                seen.add(hop)
                names[self._station(hop)].add(self.wakes.name(self.routes[hop].thread))
        by_place = sum_by(self._place[usual], totals[order], 0)
        main = next(number for number in usual if self._place[number] == by_place.argmax())
        return Detour(
            via=list(dict.fromkeys(common_name(names[key]) for key in sorted(names, reverse=True))),
            chain=[common_name(names[self._station(hop)]) for hop in self._hops(main)],
            is_inferred=self.routes[main].is_inferred,
            place=self.routes[main].place,
        )

    def _hops(self, route: int) -> Iterator[int]:
        while route != NO_ROUTE:
            yield route
            route = self.routes[route].parent

    def _station(self, route: int) -> tuple[int, int]:
        """Threads stand in for one another if they have one role and are equally far along."""
        return self.routes[route].depth, self.wakes.role[self.routes[route].thread]


def _running_victim(wakes: Wakes, roots: PlacedBlocks) -> int:
    """A victim is not blocked while it holds the GIL, so the waits that it causes are on no path
    of its own. Only in a trace that is folded does that need saying, and only of a sole victim."""
    is_folded = len(wakes.contentions[0].folded_waits) or (wakes.folded.waker != NOBODY).any()
    victims = np.unique(roots.thread[(roots.waker != NOBODY) & bool(is_folded)])
    return int(victims[0]) if len(victims) == 1 and not wakes.process_of[victims[0]] else NOBODY


class _LegsEndToEnd(EndToEnd):
    def __init__(self, legs: Legs, count: int) -> None:
        super().__init__(legs, count)
        legs = self.moved(legs).by_start()
        # Several victims may wait for one thread, and its wait still counts once.
        certain = legs.weight == 1
        reach = np.append(0, np.maximum.accumulate(legs.end * certain))[:-1]
        legs = replace(legs, start=np.where(certain, np.maximum(legs.start, reach), legs.start))
        self._legs = legs[legs.duration > 0]

    def share_covered(self, spans: Spans, cover: Spans) -> Floats:
        if not len(spans):
            return np.zeros(0)
        moved = self.moved(spans)
        share: Floats = Coverage(self.moved(cover)).within(moved) / np.maximum(moved.duration, 1)
        return share

    def on_legs(
        self, waits: Spans, density: Floats, most_ns: Floats | Ints, odds: float = 1
    ) -> tuple[Legs, Ints]:
        """The pieces of these waits that lie on legs, and the wait of each. A leg that is only
        likely is `odds` times as likely during a wait."""
        moved = self.moved(waits)
        rows = np.flatnonzero(moved.duration > 0)
        rows = rows[np.argsort(moved.start[rows], kind="stable")]
        pieces, _, window = intersect(self._legs, moved[rows])
        pieces, wait = pieces[pieces.duration > 0], rows[window[pieces.duration > 0]]
        weight = np.minimum(pieces.weight * odds, 1) * density[wait]
        total = sum_by(wait, weight * pieces.duration, len(waits))
        weight *= np.minimum(most_ns / np.maximum(total, 1), 1)[wait]
        return replace(self.moved_back(pieces), weight=weight), wait
