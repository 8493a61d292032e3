"""Where the victims were blocked, and for whom."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from gilmon.activities import Blocked
from gilmon.analysis.rank.wakes import Wakes, takes_from_queue
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import Awaited, BlockedPlace
from gilmon.intervals import Numbering, gaps, group, intersect, split, sum_by
from gilmon.model import NOBODY, Blocks, Floats, FoldedBlocks, Ints, Spans
from gilmon.sites import Frame, Site

_ON: dict[int, Awaited] = {Blocked.CALLBACK: "callback", Blocked.ASLEEP: "asleep"}


@dataclass(frozen=True)
class PlacedBlocks(Blocks):
    place: Ints
    # Below 1 where blocks are folded.
    share: Floats

    def during(self, windows: Spans) -> "PlacedBlocks":
        pieces, rows, _ = intersect(self, windows)
        return replace(pieces, lag=np.maximum(pieces.end - (self.end - self.lag)[rows], 0))


class Places:
    def __init__(self, wakes: Wakes) -> None:
        self._wakes = wakes
        whole = FoldedBlocks.of(**vars(wakes.blocks), count=1, blocked=wakes.blocks.duration)
        rows = FoldedBlocks.join([whole, wakes.folded])
        rows = rows[wakes.victims[rows.thread]]
        rows = replace(rows, site=self._sites(rows))
        is_lock = rows.kind <= Blocked.RETRIED
        keys = wakes.role[rows.thread], rows.site, np.append(wakes.role, NOBODY)[rows.waker]
        first, same = group(*keys, np.where(is_lock, Blocked.LOCK, rows.kind))
        numbers: Numbering[Hashable] = Numbering()
        place = numbers.of(self._key(rows, row) for row in first.tolist())[same]
        self.count = len(numbers.in_order())
        share = rows.density * self._unexplained(rows)
        placed = PlacedBlocks(**vars(Blocks.join([rows])), place=place, share=share)
        self.blocks = placed.during(gaps(wakes.contentions[0].own_work))

    def _sites(self, rows: FoldedBlocks) -> Ints:
        """A sleep has a site only if a sample fell in it. The others get the most usual one."""
        sites, is_known = rows.site.copy(), np.array([bool(s.stack) for s in self._wakes.sites])
        for kind in (Blocked.WORKER, Blocked.CALLBACK):
            for thread in np.unique(rows.thread[rows.kind == kind]).tolist():
                own = (rows.kind == kind) & (rows.thread == thread)
                if (known := own & is_known[sites]).any():
                    sites[own & ~known] = sum_by(sites[known], rows.blocked[known], 0).argmax()
        return sites

    def _key(self, rows: FoldedBlocks, row: int) -> Hashable:
        wakes, kind, waker = self._wakes, rows.kind[row], rows.waker[row]
        if kind == Blocked.WORKER and waker != NOBODY:
            whom: object = thread_role(wakes.process(waker).facts.name)
        else:
            whom = NOBODY if waker == NOBODY else wakes.role[waker]
        line = _line(wakes.sites[rows.site[row]])
        return wakes.role[rows.thread[row]], line, whom, max(kind, Blocked.RETRIED)

    def _unexplained(self, rows: FoldedBlocks) -> Floats:
        """For a sighting, how much of it is not one of the sleeps that have a waker."""
        line = Numbering[Hashable]().of(map(_line, self._wakes.sites))
        first, same = group(rows.thread, line[rows.site])
        is_seen, is_sleep = rows.kind == Blocked.ASLEEP, rows.kind > Blocked.RETRIED
        seen, explained = (
            sum_by(same, rows.blocked * some, len(first)) for some in (is_seen, is_sleep & ~is_seen)
        )
        return np.where(is_seen, np.maximum(1 - explained / np.maximum(seen, 1), 0)[same], 1)

    def summaries(self, indirect_ns: Floats) -> list[BlockedPlace]:
        """One for each place, in the order of their numbers."""
        return [
            self._summary(blocks, lost)
            for blocks, lost in zip(
                split(self.blocks, self.blocks.place, self.count), indirect_ns.tolist(), strict=True
            )
        ]

    def _summary(self, blocks: PlacedBlocks, indirect_ns: float) -> BlockedPlace:
        if not len(blocks):
            return BlockedPlace("", "", (), 0, None, "asleep", 0)
        wakes, blocked = self._wakes, blocks.duration * blocks.share
        first, same = group(blocks.site)
        site = wakes.sites[blocks.site[first[sum_by(same, blocked, len(first)).argmax()]]]
        wakers, kind = np.unique(blocks.waker[blocks.waker != NOBODY]).tolist(), blocks.kind[0]
        names = [
            wakes.process(waker).facts.name if kind == Blocked.WORKER else wakes.threads[waker].name
            for waker in wakers
        ]
        threads = np.unique(blocks.thread).tolist()
        facts = [wakes.process(thread).facts for thread in threads]
        return BlockedPlace(
            worker=common_name(some.name if some.is_worker else "" for some in facts),
            thread=common_name(wakes.threads[thread].name for thread in threads),
            stack=site.stack,
            blocked_ns=float(blocked.sum()),
            woken_by=common_name(names) if names else None,
            on=_ON.get(kind) or ("work" if wakes.await_signals(blocks[:1])[0] else "lock"),
            indirect_ns=indirect_ns,
        )


def _line(site: Site) -> Hashable:
    return site.frame and (site.frame.file, site.frame.line)


def awaits_data(stack: tuple[Frame, ...]) -> bool:
    """Whether the thread is in an iterator, or takes from a queue."""
    return any(map(takes_from_queue, stack[:1])) or any(
        frame.function in ("__next__", "__iter__", "__anext__")
        or (frame.function == "get" and frame.file_name in ("queue.py", "queues.py"))
        for frame in stack
    )
