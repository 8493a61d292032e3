"""How busy a rank's other threads are, which limits what the trainer can gain.

Threads are numbered as in `Wakes`.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gilmon.activities import Blocked
from gilmon.analysis.rank.paths import Paths
from gilmon.analysis.rank.places import PlacedBlocks, awaits_data
from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import Helper
from gilmon.intervals import FOREVER, Coverage, sum_by, union
from gilmon.model import NOBODY, Blocks, Floats, FoldedWaits, Ints, Mask, Spans, Steps, Waits

# A thread supplies a place if the path comes to it in this share of the time blocked there.
_REGULAR_SHARE = 0.5
_STEADY_SHARE = 0.9
# Three samples can fall into the briefest of rests.
_CHANCE_SIGHTINGS_NS = 60_000_000
_FEWEST_WAKES, _WAKES_PER_STEP = 3, 0.1
_LISTENING = re.compile(r"(\b|_)(recv\w*|select|poll|accept)\b")


class Supplier(NamedTuple):
    """Threads of one role whose work the victims regularly wait for at one place."""

    place: int
    depth: int  # Its routes'.
    threads: Ints


class Workloads:
    def __init__(self, wakes: Wakes) -> None:
        self._wakes, folded = wakes, wakes.folded
        # A worker waits for its next task in a pipe, where it is only ever seen asleep.
        is_idle = np.array([awaits_data(site.stack[:6]) for site in wakes.sites])[folded.site]
        folded = folded[(folded.kind != Blocked.ASLEEP) | is_idle]
        brief = FoldedWaits.join(
            [wakes.numbered(c.folded_waits, i) for i, c in enumerate(wakes.contentions)]
        )
        self._idle = Spans.join([wakes.blocks, wakes.waits, folded, brief])
        whole = np.ones(len(wakes.blocks) + len(wakes.waits))
        is_seen = folded.kind == Blocked.ASLEEP
        seen_ns = np.maximum(sum_by(folded.thread, folded.blocked * is_seen, 0)[folded.thread], 1)
        certain = np.where(is_seen, np.maximum(1 - _CHANCE_SIGHTINGS_NS / seen_ns, 0), 1)
        self._density = np.concatenate((whole, folded.density * certain, brief.density))

    def lives(self, start: Ints | int, end: Ints | int) -> Spans:
        lives = self._wakes.lives
        since = np.maximum(lives.start, start)
        return replace(lives, start=since, end=np.maximum(np.minimum(lives.end, end), since))

    def idle_ns(self, lives: Spans) -> Floats:
        """For each thread, how much of that life it was blocked or waited for the GIL."""
        idle = self._idle
        start = np.maximum(idle.start, lives.start[idle.thread])
        inside = np.maximum(np.minimum(idle.end, lives.end[idle.thread]) - start, 0)
        return np.minimum(sum_by(idle.thread, inside * self._density, len(lives)), lives.duration)

    def cpu_ns(self, lives: Spans) -> Floats:
        """A thread that lived too briefly for the kernel's figure to be read ran while it held the
        GIL."""
        wakes = self._wakes
        holds = [contention.process.holds for contention in wakes.contentions]
        held = np.concatenate(
            [
                sum_by(some.thread, some.held, len(contention.process.threads))
                for some, contention in zip(holds, wakes.contentions, strict=True)
            ]
        )
        cpu = np.array([thread.cpu_ns for thread in wakes.threads], np.float64)
        is_brief = wakes.lives.duration < 500_000_000
        cpu = np.where((cpu == 0) | is_brief, np.maximum(cpu, held), cpu)
        spent: Floats = cpu * lives.duration / np.maximum(wakes.lives.duration, 1)
        return spent

    def suppliers(self, paths: Paths, roots: PlacedBlocks) -> list[Supplier]:
        wakes, blocked = self._wakes, sum_by(roots.place, roots.duration * roots.share, 0)
        members: dict[tuple[int, int, int], set[int]] = defaultdict(set)
        reach: dict[tuple[int, int, int], float] = defaultdict(float)
        for number, route in enumerate(paths.routes):
            if not route.supplies:
                continue
            depth, thread = route.depth, route.thread
            if process := wakes.process_of[thread]:  # Its other threads only pass its batches on.
                depth, thread = FOREVER, self._main_thread(process)
            members[route.place, depth, wakes.role[thread]].add(thread)
            reach[route.place, depth, wakes.role[thread]] += paths.reach_ns[number]
        listeners = self._listeners()
        return [
            Supplier(place, depth, np.array(sorted(threads)))
            for (place, depth, role), threads in members.items()
            if reach[place, depth, role] >= _REGULAR_SHARE * blocked[place]
            and listeners.isdisjoint(threads)
        ]

    def _listeners(self) -> set[int]:
        """The threads that were seen to come from a socket or a pipe. They may have been idle there
        until the trainer asked for something, so how busy they are is not known."""
        contention = self._wakes.contentions[0]
        frames = [site.stack[0] if site.stack else None for site in contention.process.sites]
        listens = np.array(
            [bool(f and _LISTENING.search(f"{f.function} {f.source}")) for f in frames]
        )
        waits = Waits.join([contention.waits, contention.folded_waits])
        return set(np.unique(waits.thread[listens[waits.site]]).tolist())

    def _main_thread(self, index: int) -> int:
        process = self._wakes.contentions[index].process
        tids = [thread.tid for thread in process.threads]
        pid = process.facts.pid
        return self._wakes.first[index] + (tids.index(pid) if pid in tids else 0)

    def slack_ns(self, supplier: Supplier, roots: PlacedBlocks, passers: Ints) -> float:
        """The most time that could be saved at its place before it had no rest. The `passers` are
        the threads between it and the victim."""
        own, group = roots[roots.place == supplier.place], supplier.threads
        start, end = int(own.start.min()), int(own.end.max())
        # Every supplier rests while its last batch is on its way.
        lives = self.lives(start, start + round(_STEADY_SHARE * (end - start)))
        is_passer = np.isin(np.arange(len(lives)), passers)
        needed_ns = (lives.duration - self.idle_ns(lives))[group].sum()
        needed_ns += self._kept_waiting_ns(group, is_passer)
        alive_ns = union(lives[group]).duration.sum()
        return float(alive_ns - needed_ns / at_once(lives[group])) / _STEADY_SHARE

    def _kept_waiting_ns(self, group: Ints, holders: Mask) -> float:
        """Passing its work on takes the GIL from a supplier, however soon that is done."""
        wakes, total = self._wakes, 0.0
        for index in np.unique(wakes.process_of[group]).tolist():
            contention, first = wakes.contentions[index], wakes.first[index]
            waits, folded = contention.waits, contention.folded_blame
            blame = contention.process.blame
            waits = waits[np.isin(waits.thread + first, group)]
            caused = Coverage(waits).within(blame) * blame.density
            with_hand_off = waits.duration.sum() / max(caused.sum(), 1)
            total += caused[holders[blame.thread + first]].sum() * with_hand_off
            is_kept = np.isin(folded.thread + first, group) & holders[folded.holder + first]
            total += folded.caused[is_kept].sum()
        return total

    def helpers(self, steps: Steps, roots: PlacedBlocks, suppliers: list[Supplier]) -> list[Helper]:
        """All but the victims, by role. The first step, which may be start-up, does not count."""
        if not len(steps):
            return []
        wakes, steady = self._wakes, steps[1:] if len(steps) > 1 else steps
        start, end = int(steady.start[0]), int(steady.end[-1])
        lives, span = self.lives(start, end), max(end - start, 1)
        busy, cpu = lives.duration - self.idle_ns(lives), self.cpu_ns(lives)
        often = max(_FEWEST_WAKES, _WAKES_PER_STEP * len(steps))
        waited_at = np.flatnonzero(np.bincount(roots.place) >= often).tolist()
        needed = np.zeros(wakes.role.max(initial=0) + 1)
        for group in (supplier.threads for supplier in suppliers if supplier.place in waited_at):
            role = wakes.role[group[0]]
            needed[role] = max(needed[role], busy[group].sum() / at_once(lives[group]) / span)

        blocks = Blocks.join([wakes.blocks, wakes.folded])
        counts = np.append(np.ones(len(wakes.blocks)), wakes.folded.count)
        by_victim = (blocks.waker != NOBODY) & wakes.victims[blocks.waker]
        woken = sum_by(wakes.role[blocks.thread], counts * by_victim, len(needed))
        helpers = []
        for role in np.unique(wakes.role[~wakes.victims & ~wakes.hidden]).tolist():
            group = np.flatnonzero((wakes.role == role) & ~wakes.victims)
            share = busy[group].sum() / at_once(lives[group]) / span
            helpers.append(
                Helper(
                    role=thread_role(wakes.threads[group[0]].name),
                    is_in_worker=bool(wakes.process_of[group[0]]),
                    cores=float(cpu[group].sum() / span),
                    needed_share=float(needed[role]),
                    driven_share=float(share) if woken[role] >= often else 0.0,
                )
            )
        return helpers


def at_once(lives: Spans) -> int:
    return max(int(Coverage(lives[lives.duration > 0]).level.max()), 1)
