"""How busy a rank's other threads are, which limits what the trainer can gain.

Threads are numbered as in `Wakes`.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from gilmon.activities import Blocked
from gilmon.analysis.rank.paths import Paths
from gilmon.analysis.rank.places import PlacedBlocks, awaits_data
from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import Helper
from gilmon.intervals import Coverage, max_by, min_by, sum_by
from gilmon.model import NOBODY, Blocks, Floats, FoldedWaits, Ints, Spans, Steps

# A thread supplies a place if the path comes to it in this share of the time blocked there.
_REGULAR_SHARE = 0.5
_FEWEST_WAKES, _WAKES_PER_STEP = 3, 0.1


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
        self._density = np.concatenate((whole, folded.density, brief.density))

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

    def suppliers(self, paths: Paths, roots: PlacedBlocks) -> dict[int, list[Ints]]:
        """By place, the groups of threads whose work the victims regularly wait for there."""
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
        groups = defaultdict(list)
        for key, threads in members.items():
            if reach[key] >= _REGULAR_SHARE * blocked[key[0]]:
                groups[key[0]].append(np.array(sorted(threads)))
        return groups

    def _main_thread(self, index: int) -> int:
        process = self._wakes.contentions[index].process
        tids = [thread.tid for thread in process.threads]
        pid = process.facts.pid
        return self._wakes.first[index] + (tids.index(pid) if pid in tids else 0)

    def slack_ns(self, roots: PlacedBlocks, suppliers: dict[int, list[Ints]]) -> dict[int, float]:
        """By place, the most time that could be saved there before some supplier had no rest."""
        since, until = (
            min_by(roots.place, roots.start, roots.place.max(initial=0) + 1),
            max_by(roots.place, roots.end, roots.place.max(initial=0) + 1),
        )
        slack = {}
        for place, groups in suppliers.items():
            lives = self.lives(since[place], until[place])
            idle = self.idle_ns(lives)
            slack[place] = min(
                _time_alive(lives[group])
                - (lives.duration - idle)[group].sum() / at_once(lives[group])
                for group in groups
            )
        return slack

    def helpers(
        self, steps: Steps, roots: PlacedBlocks, suppliers: dict[int, list[Ints]]
    ) -> list[Helper]:
        """All but the victims, by role. The first step, which may be start-up, does not count."""
        if not len(steps):
            return []
        wakes, start, end = (
            self._wakes,
            int(steps.start[min(len(steps) - 1, 1)]),
            int(steps.end[-1]),
        )
        lives, span = self.lives(start, end), max(end - start, 1)
        busy, cpu = lives.duration - self.idle_ns(lives), self.cpu_ns(lives)
        often = max(_FEWEST_WAKES, _WAKES_PER_STEP * len(steps))
        waited_at = np.flatnonzero(np.bincount(roots.place) >= often).tolist()
        needed = np.zeros(wakes.role.max(initial=0) + 1)
        for group in (group for place in waited_at for group in suppliers.get(place, [])):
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


def _time_alive(lives: Spans) -> float:
    coverage = Coverage(lives)
    return float(np.diff(coverage.times)[coverage.level[:-1] > 0].sum())
