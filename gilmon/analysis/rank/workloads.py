"""How busy a rank's other threads are, which limits what the trainer can gain.

Threads are numbered as in `Wakes`.
"""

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
from gilmon.intervals import Coverage, EndToEnd, integers, sum_by
from gilmon.model import NOBODY, Blocks, Floats, Ints, Spans, Steps

# A thread supplies a place if the path comes to it in this share of the time blocked there.
_REGULAR_SHARE = 0.5
# Three samples can fall into the briefest of rests.
_CHANCE_SIGHTINGS_NS = 60_000_000
_LEAST_UNHINDERED = 0.01
_FEWEST_WAKES, _WAKES_PER_STEP = 3, 0.1


class Supplier(NamedTuple):
    """Threads of one role whose work the victims regularly wait for at one place."""

    place: int
    threads: Ints


class Workloads:
    def __init__(self, wakes: Wakes) -> None:
        self._wakes, folded = wakes, wakes.folded
        self.is_data_site = np.array([awaits_data(site.stack[:6]) for site in wakes.sites], bool)
        # A worker waits for its next task in a pipe, where it is only ever seen asleep.
        folded = folded[(folded.kind != Blocked.ASLEEP) | self.is_data_site[folded.site]]
        brief = wakes.folded_waits
        idle = Spans.join([wakes.blocks, wakes.waits, folded, brief])
        whole = np.ones(len(wakes.blocks) + len(wakes.waits))
        is_seen = folded.kind == Blocked.ASLEEP
        seen_ns = np.maximum(sum_by(folded.thread, folded.blocked * is_seen, 0)[folded.thread], 1)
        certain = np.where(is_seen, np.maximum(1 - _CHANCE_SIGHTINGS_NS / seen_ns, 0), 1)
        density = np.concatenate((whole, folded.density * certain, brief.density))
        self._layout = EndToEnd(wakes.lives, len(wakes.threads))
        self._idle_time = Coverage.weighted((self._layout.moved(idle), density))
        self.listeners = self._listeners()

    def idle_until(self, threads: Ints, times: Ints) -> Floats:
        """How long each of these threads had been blocked or had waited for the GIL by then."""
        so_far = self._layout.moved(Spans.of(threads, 0, times))
        return self._idle_time.within(so_far).astype(np.float64)

    def lives(self, start: Ints | int, end: Ints | int) -> Spans:
        lives = self._wakes.lives
        since = np.maximum(lives.start, start)
        return replace(lives, start=since, end=np.maximum(np.minimum(lives.end, end), since))

    def idle_ns(self, lives: Spans) -> Floats:
        """For each thread, how much of that life it was blocked or waited for the GIL."""
        idle = self._idle_time.within(self._layout.moved(lives))
        return np.minimum(idle, lives.duration).astype(np.float64)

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
                depth, thread = 0, self._main_thread(process)
            members[route.place, depth, wakes.role[thread]].add(thread)
            reach[route.place, depth, wakes.role[thread]] += paths.reach_ns[number]
        listeners = set(self.listeners.tolist())
        return [
            Supplier(place, np.array(sorted(threads)))
            for (place, depth, role), threads in members.items()
            if reach[place, depth, role] >= _REGULAR_SHARE * blocked[place]
            and listeners.isdisjoint(threads)
        ]

    def _listeners(self) -> Ints:
        """The threads that read a socket, a pipe or the like. They may be idle there until the
        trainer asks for something, so how busy they are is not known."""
        wakes = self._wakes
        # For the two ends of a DataLoader's pipes it is.
        blocks = Blocks.join([wakes.blocks, wakes.folded])
        workers = list(map(self._main_thread, range(1, len(wakes.contentions))))
        known = np.append(blocks.thread[blocks.kind == Blocked.WORKER], integers(workers))
        return np.setdiff1d(np.flatnonzero([thread.listens for thread in wakes.threads]), known)

    def _main_thread(self, index: int) -> int:
        process = self._wakes.contentions[index].process
        tids = [thread.tid for thread in process.threads]
        pid = process.facts.pid
        return self._wakes.first[index] + (tids.index(pid) if pid in tids else 0)

    def helpers(self, steps: Steps, roots: PlacedBlocks, suppliers: list[Supplier]) -> list[Helper]:
        """All but the victims, by role. The first step, which may be start-up, does not count."""
        if not len(steps):
            return []
        wakes, steady = self._wakes, steps[1:] if len(steps) > 1 else steps
        start, end = int(steady.start[0]), int(steady.end[-1])
        lives, span = self.lives(start, end), max(end - start, 1)
        busy, cpu = lives.duration - self.idle_ns(lives), self.cpu_ns(lives)
        waits, brief = wakes.waits, wakes.folded_waits
        waiting = Coverage.weighted(
            (self._layout.moved(waits), 1), (self._layout.moved(brief), brief.density)
        )
        queued = np.array([t.run_queue_ns / max(t.end - t.start, 1) for t in wakes.threads])
        hindered = (
            waiting.within(self._layout.moved(lives)) / np.maximum(lives.duration, 1) + queued
        )
        unhindered = np.minimum(cpu / np.maximum(1 - hindered, _LEAST_UNHINDERED), lives.duration)
        often = max(_FEWEST_WAKES, _WAKES_PER_STEP * len(steps))
        waited_at = np.flatnonzero(np.bincount(roots.place) >= often).tolist()
        needed = {wakes.role[s.threads[0]] for s in suppliers if s.place in waited_at}

        blocks = Blocks.join([wakes.blocks, wakes.folded])
        counts = np.append(np.ones(len(wakes.blocks)), wakes.folded.count)
        by_victim = (
            (blocks.waker != NOBODY) & wakes.victims[blocks.waker] & wakes.await_signals(blocks)
        )
        woken = sum_by(wakes.role[blocks.thread], counts * by_victim, len(wakes.threads))
        helpers = []
        for role in np.unique(wakes.role[~wakes.victims & ~wakes.hidden]).tolist():
            group = np.flatnonzero((wakes.role == role) & ~wakes.victims)
            share = busy[group].sum() / at_once(lives[group]) / span
            helpers.append(
                Helper(
                    role=thread_role(wakes.threads[group[0]].name),
                    is_in_worker=bool(wakes.process_of[group[0]]),
                    cores=float(cpu[group].sum() / span),
                    is_needed=role in needed,
                    driven_share=float(share) if woken[role] >= often else 0.0,
                    unhindered_cores=float(unhindered[group].sum() / span),
                )
            )
        return helpers


def at_once(lives: Spans) -> int:
    return max(int(Coverage(lives[lives.duration > 0]).level.max()), 1)
