"""The waits of other threads that lay on the victims' paths."""

from dataclasses import dataclass, replace

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline.paths import NO_ROUTE, Awaited, Paths
from gilmon.analysis.timeline.stalls import Causes, Stalls, blame, explained
from gilmon.intervals import EndToEnd, gaps, group, intersect, max_by, sum_by, time_within
from gilmon.model import NOBODY, Floats, Ints, Spans


@dataclass(frozen=True)
class IndirectWaits(Stalls):
    """Here `thread` is the victim that was blocked meanwhile, at this `place`."""

    route: Ints
    place: Ints
    # A victim is not blocked while it holds the GIL, so the part of a wait that it caused is on no
    # path of its own. The weight is only this share of the whole, and this thread gets no blame.
    others_share: Floats
    spared: Ints

    def blame(self, causes: Causes) -> Floats:
        whole = replace(self, weight=self.weight / self.others_share)
        return np.where(causes.thread == self.spared.max(initial=NOBODY), 0, blame(whole, causes))

    def route_of(self, causes: Causes) -> Ints:
        """Finds the route of the last of these waits to begin before each cause ended."""
        if not len(self):
            return np.full(len(causes), NO_ROUTE)
        layout = EndToEnd(self.by_lane, int(max(c.lane.max(initial=0) for c in (self, causes))) + 1)
        starts = layout.moved(self.by_lane).start
        order = np.argsort(starts, kind="stable")
        rows = np.searchsorted(starts[order], layout.moved(causes.by_lane).end) - 1
        return np.append(self.route[order], NO_ROUTE)[rows]


def indirect_waits(paths: Paths) -> tuple[IndirectWaits, IndirectWaits]:
    """Returns those while a victim was blocked, and those in the same work before it was."""
    both = Spans.join([paths.awaited, paths.awaited_later])
    layout = EndToEnd(both, len(paths.timeline.threads))
    during = layout.moved(paths.awaited)
    before = intersect(layout.moved(paths.awaited_later), gaps(during))[0]
    return _on_paths(paths, layout, during), _on_paths(paths, layout, before)


def _on_paths(paths: Paths, layout: EndToEnd, awaited: Awaited) -> IndirectWaits:
    timeline = paths.timeline
    if not len(awaited):
        return IndirectWaits.empty()
    # Several victims may wait for one thread, and its wait still counts once.
    awaited = awaited.without_overlaps(awaited.weight == 1)
    victim, place = np.array([(route.victim, route.place) for route in paths.routes]).T
    spared, resting = _sole_victim(paths)
    by_spared = timeline.causes[timeline.causes.thread == spared]

    def on_the_path(waits: Stalls, odds: float, awake_share: Floats | float) -> IndirectWaits:
        """The waits lie in that share of their spans, and during a wait its thread is `odds` times
        as likely to be awaited as it is otherwise."""
        others_share = 1 - explained(waits, by_spared) / np.maximum(waits.ns, 1)
        density = 1 / np.maximum(awake_share, waits.weight * others_share + 1e-12)
        moved = layout.moved(waits)
        rows = np.flatnonzero((moved.duration > 0) & (others_share > 1e-9))
        rows = rows[np.argsort(moved.start[rows], kind="stable")]
        pieces, _, window = intersect(awaited, Spans.join([moved])[rows])
        wait = rows[window]
        chance = np.minimum(pieces.weight * odds, 1) * density[wait]
        covered = sum_by(wait, chance * pieces.duration, 0)[wait] / waits.duration[wait]
        spans = layout.moved_back(pieces)
        columns = vars(waits[wait]) | {
            "thread": victim[pieces.route],
            "route": pieces.route,
            "place": place[pieces.route],
            "start": spans.start,
            "end": spans.end,
            "weight": (waits.weight * others_share)[wait] * chance / np.maximum(covered, 1),
        }
        found = IndirectWaits.of(**columns, others_share=others_share[wait], spared=spared)
        return found[found.duration > 0]

    waits = timeline.holdups[np.isin(timeline.holdups.thread, awaited.thread)]
    stretches = _stretches(waits[waits.is_folded == 1])
    blocks = timeline.blocks[timeline.blocks.is_folded == 0]
    # Folded waits lie in the time in which the thread was not blocked, nor the victim running.
    awake = resting * (1 - time_within(stretches, blocks) / stretches.duration)
    whole = on_the_path(waits[waits.is_folded == 0], 1 / resting, 1)
    found = IndirectWaits.join([whole, on_the_path(stretches, 1, awake)])
    return replace(found, kept=explained(found, timeline.causes) / np.maximum(found.ns, 1))


def _stretches(folded: Stalls) -> Stalls:
    """Joins the rows of each lane, which differ only in where the thread waited."""
    first, same = group(folded.lane)
    longest = max_by(same, folded.longest_kept, len(first))
    return replace(folded[first], weight=sum_by(same, folded.weight, 0), longest_kept=longest)


def _sole_victim(paths: Paths) -> tuple[int, float]:
    """Returns the victim to spare and how much of the time it did not hold the GIL. Exact times
    show when it was not blocked, so this is needed only where some are folded."""
    timeline = paths.timeline
    roots = paths.roots
    in_main = timeline.threads.process_of == 0
    is_folded = timeline.waits.is_folded[in_main[timeline.waits.thread]].any()
    victims = np.unique(roots.thread[roots.waker != NOBODY])
    is_folded |= timeline.wakes.is_folded.any()
    if len(victims) > 1 or not in_main[victims[0]] or not is_folded:
        return NOBODY, 1
    span = Spans.of(victims, roots.start.min(), roots.end.max())
    held_ns = time_within(span, timeline.holds, timeline.holds.density)[0]
    return int(victims[0]), max(1 - held_ns / max(span.duration[0], 1), guess.LEAST_REST_SHARE)
