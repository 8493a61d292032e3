"""Where the victims were blocked, and for whom."""

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import common_name
from gilmon.analysis.rows import grouped, summed
from gilmon.analysis.summary import BlockedPlace
from gilmon.analysis.timeline import Costs, kinds
from gilmon.intervals import heaviest, sum_by
from gilmon.model import NOBODY, Work, surely_seen
from gilmon.sites import Site

_PLACES_KEPT = 40
_FEWEST_SIGHTINGS = 5


def blocked_places(costs: Costs) -> dict[int, BlockedPlace]:
    """Has the longest first, by their numbers in the paths."""
    paths = costs.paths
    threads = costs.threads
    blocked_ns = sum_by(paths.blocks.place, paths.blocks.ns, 0)
    indirect_ns = sum_by(costs.indirect_waits.place, costs.indirect_waits.ns, paths.places)
    longest = np.argsort(-blocked_ns, kind="stable")[:_PLACES_KEPT]
    places = {}
    for place in longest[blocked_ns[longest] >= 1].tolist():
        blocks = paths.blocks[paths.blocks.place == place]
        kind = int(blocks.kind[0])
        awaited = np.unique(blocks.waker[blocks.waker != NOBODY]).tolist()
        wakers = [
            threads.process(waker).facts.name if kind == kinds.WORKER else threads.all[waker].name
            for waker in awaited
        ]
        seen = [work for waker in awaited for work in threads.all[waker].work]
        for_them_ns = paths.blocks.ns[np.isin(paths.blocks.waker, awaited)].sum()
        places[place] = BlockedPlace(
            worker=common_name(map(threads.worker, np.unique(blocks.thread).tolist())),
            thread=threads.common_name(blocks.thread),
            stack=costs.timeline.sites[heaviest(blocks.site, blocks.ns)].stack,
            blocked_ns=float(blocked_ns[place]),
            woken_by=common_name(wakers) if wakers else None,
            kind=kind,
            indirect_ns=float(indirect_ns[place]),
            work=_usual(surely_seen(seen, blocked_ns[place] / max(for_them_ns, blocked_ns[place]))),
        )
    return places


def _usual(seen: tuple[Work, ...]) -> Work | None:
    alike = grouped(seen, lambda work: (Site(work.stack).line, work.manner))
    usual = max((summed(some, "seen") for some in alike), key=lambda work: work.seen, default=None)
    if usual is None or not usual.stack or usual.seen < _FEWEST_SIGHTINGS:
        return None
    return usual if guess.is_most(usual.seen, sum(work.seen for work in seen)) else None
