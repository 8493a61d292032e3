"""Answers what a job would gain if some of what holds it up were removed.

A step is first shortened by the removed waits and delays in it, as far as a GPU did not work
through them. Then the limits apply in turn: a tick, a slower thread, what the calm steps show, a
slower rank, the GPU's kernels, the cores, and a thread that the trainer may come to wait for.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import FIXES_BY_STEP, Holder, RankSummary, ThreadSummary, Workload
from gilmon.analysis.what_if.steps import JobSteps
from gilmon.intervals import by_step, sum_by
from gilmon.model import Floats, Machine

Limit = Literal["", "tick", "supplier", "calm", "device", "ranks", "cores"]
# A limit is named if it makes the step this much longer.
_NOTICEABLY_LONGER = 1.02


class Removal(NamedTuple):
    # This share of each holder's cost goes, and the share `rest` of all other waiting.
    shares: Mapping[Holder, float]
    rest: float = 0
    # These holders' threads no longer need the cores, unless the trainer needs their work.
    moved: Sequence[Holder] = ()
    # The threads no longer take turns, and so compete for the cores.
    frees_threads: bool = False


class Spared(NamedTuple):
    """The most and the least time that a thread would gain."""

    best: float
    cautious: float
    # This part of the most is not hand-off, in which nobody was in its way.
    kept: float


class Step(NamedTuple):
    """The mean step. The ends differ where the recording cannot tell what would limit it."""

    best: float
    cautious: float
    # This would keep it from getting shorter still, if not the trainer's own path.
    limit: Limit


class WhatIf:
    """Call it with a removal."""

    def __init__(self, ranks: list[RankSummary]) -> None:
        self.ranks = ranks
        self.steps = JobSteps(ranks)

    def __call__(self, removed: Removal) -> "Outcome":
        return Outcome(self, removed)

    @cached_property
    def without_anything(self) -> "Outcome":
        """Its gain is what the GIL cost."""
        return self(Removal({}, rest=1, moved=[h for rank in self.ranks for h in rank.holders]))


class Outcome:
    """Works out only what is asked of it."""

    def __init__(self, what_if: WhatIf, removed: Removal) -> None:
        self._ranks = what_if.ranks
        self._steps = what_if.steps
        self._removed = removed

    @cached_property
    def _shares(self) -> list[Floats]:
        """Returns for each rank the removed share of each fix up to NO_FIX, and then of all."""
        removed = self._removed
        found = []
        for rank in self._ranks:
            holders = rank.holders if removed.shares else []
            fix = np.array([min(holder.fix_number, FIXES_BY_STEP) for holder in holders], np.int64)
            cost = np.array([holder.cost_ns for holder in holders])
            gone = cost * [removed.shares.get(holder, removed.rest) for holder in holders]
            of_fix, gone_of_fix = (sum_by(fix, ns, FIXES_BY_STEP + 1) for ns in (cost, gone))
            # What kept no victim waiting has no holder, so only a removal of everything has it.
            unknown = 0 if removed.frees_threads else removed.rest
            shares = np.where(of_fix > 0, gone_of_fix / np.maximum(of_fix, 1e-9), unknown)
            exposed = 1 - np.array([holder.hidden_ns for holder in holders]) / np.maximum(cost, 1)
            of_all = gone @ exposed / (cost @ exposed) if cost @ exposed >= 1 else removed.rest
            found.append(np.append(shares, (removed.rest, of_all)))
        return found

    @cached_property
    def gain_ns(self) -> float:
        """Returns the most that all victims would gain. The ranks step together, and count once."""
        gains = [
            (victim.steps, self.spared(index, victim).best)
            for index, rank in enumerate(self._ranks)
            for process in rank.processes
            for victim in process.victims
        ]
        stepping = max((ns for steps, ns in gains if steps), default=0)
        return stepping + sum(ns for steps, ns in gains if not steps)

    def spared(self, rank: int, thread: ThreadSummary) -> Spared:
        """`rank` is an index into the job's ranks."""
        share = float(self._shares[rank][-1])
        kept = thread.kept_ns / max(thread.held_up_ns, 1)
        exposed = max(1 - thread.hidden_ns / max(thread.held_up_ns, 1), 0)
        bare = max(exposed - thread.perhaps_hidden_ns / max(thread.held_up_ns, 1), 0)
        figures = self._ranks[rank].steps
        if thread.steps and figures.number:
            in_steps = sum(figures.gil_wait) + sum(figures.indirect) + sum(figures.delay)
            outside = share * max(thread.held_up_ns - in_steps, 0)
            best, cautious = (
                outside * part + len(self._steps.numbers) * (self._steps.mean_ns - step_ns)
                for part, step_ns in ((exposed, self.step.best), (bare, self.step.cautious))
            )
            # A rank also loses what the others wait, so their hand-off counts too.
            kept = self._steps.kept_share
        else:
            absorbed_ns = thread.pace.absorbed_ns if thread.pace else 0
            whole_ns = max(thread.held_up_ns - absorbed_ns, 0)
            removed_ns = share * max(thread.held_up_ns, whole_ns)
            best, cautious = (min(removed_ns * part, whole_ns) for part in (exposed, bare))
        return Spared(best, min(cautious, kept * best), kept * best)

    @cached_property
    def saved(self) -> Floats:
        """Returns what is removed from each step. A wait that does not happen has no hand-off."""
        return self._saved("whole")

    def _saved(self, column: str) -> Floats:
        rows = []
        for index, caused in zip(self._steps.indexes, self._steps.caused, strict=True):
            numbers = self._ranks[index].steps.number
            gone = getattr(caused, column) * self._shares[index][caused.fix]
            has_causes = sum_by(caused.step, caused.whole, len(numbers)) > 0
            share = np.where(
                has_causes, sum_by(caused.step, gone, len(numbers)), self._removed.rest
            )
            rows.append((numbers, share))
        return self._steps.held_up * by_step(self._steps.numbers, rows)

    @cached_property
    def step(self) -> Step:
        steps = self._steps
        slacks = [rank.slack for rank in steps.ranks]
        absorbed: dict[Limit, Floats] = {
            "tick": steps.absorbed_by_ticks,
            "supplier": np.array([slack.absorbed_ns for slack in slacks]),
            "calm": steps.absorbed_as_calm_steps_show,
        }
        # A missed tick can cost more than the wait, if nothing else takes that back.
        most = np.max(list(absorbed.values()), axis=0)
        surely = np.where(most > 0, most, absorbed["tick"])
        perhaps = np.array([slack.perhaps_absorbed_ns + slack.suspected_ns for slack in slacks])
        most_saved, least_saved = self._saved("best"), self._saved("cautious")
        path = self._on_the_path(most_saved, surely, is_hopeful=True)
        best = self._on_the_cores(path, is_hopeful=True)
        perhaps = np.where(perhaps > 0, np.maximum(surely, perhaps), surely)
        cautious = self._on_the_path(least_saved, perhaps, is_hopeful=False)
        cautious = max(self._on_the_cores(cautious, False), steps.mean_ns * self._driven())
        removed_share = np.nansum(self.saved) / max(np.nansum(steps.held_up), 1)
        cautious = min(cautious, steps.mean_ns - removed_share * steps.gain_that_calm_steps_show)

        limit: Limit = ""
        unlimited, past_the_device = (
            steps.mean_ns - np.nanmax(saved, axis=0).mean() for saved in (self.saved, most_saved)
        )
        if best > _NOTICEABLY_LONGER * path:
            limit = "cores"
        elif path > _NOTICEABLY_LONGER * unlimited:
            limit = max(absorbed, key=lambda name: absorbed[name].max())
            by_the_device = max(past_the_device, steps.kernels_ns) - unlimited
            by_its_waits = most.max() <= np.nansum(steps.matrix("device"), axis=1).max()
            if guess.is_most(by_the_device, path - unlimited) and steps.shows_its_device:
                limit = "device"
            elif not guess.is_most(most.max(), (path - unlimited) * len(steps.numbers)):
                limit = "ranks" if len(steps.ranks) > 1 else ""
            elif limit == "calm" and by_its_waits:
                limit = "device"
        return Step(best, max(best, float(cautious)), limit)

    def _on_the_path(self, saved: Floats, absorbed_ns: Floats, is_hopeful: bool) -> float:
        steps = self._steps
        saved, whole = (np.minimum(ns, steps.overruns) for ns in (saved, steps.held_up))
        most = np.maximum(np.nansum(steps.held_up, axis=1) - absorbed_ns, 0)
        of_saved, of_whole = (most / np.maximum(np.nansum(ns, axis=1), 1) for ns in (saved, whole))
        saved = saved * np.minimum(of_saved, np.maximum(of_whole, 1))[:, None] * steps.slowing
        carried = np.nan_to_num(saved) * steps.carried_share
        saved = saved - carried + np.roll(carried, 1, axis=1)
        # A step ends with its slowest rank, so it gains the least that any rank can give.
        given = saved + np.nan_to_num(steps.slack)
        gains = (len(rows) * np.fmin.reduce(given[rows]) for rows in steps.parties)
        gain = np.nansum(list(gains), axis=0) / len(given)
        if is_hopeful:
            # Where nothing shows who came last, it may have been the rank that was held up most.
            gain = np.where(np.isnan(steps.slack).all(axis=0), np.nanmax(saved, axis=0), gain)
        return max(float((steps.durations - gain).mean()), steps.kernels_ns)

    @cached_property
    def _staying(self) -> list[list[Workload]]:
        moved = (holder for holder in self._removed.moved if not holder.site.is_collector)
        threads = {(holder.thread, bool(holder.worker)) for holder in moved}
        gone = {(thread_role(name), is_in_worker) for name, is_in_worker in threads}
        return [
            [w for w in rank.workloads if w.is_needed or (w.role, w.is_in_worker) not in gone]
            for rank in self._steps.ranks
        ]

    def _on_the_cores(self, path_ns: float, is_hopeful: bool) -> float:
        """No step is shorter than its work takes on the cores. A thread that the trainer does not
        need may have a fixed amount to do in each step, or at best only take its share of them."""
        steps = self._steps
        are_free = self._removed.frees_threads
        work_ns: dict[Machine, float] = defaultdict(float)
        rivals: dict[Machine, float] = defaultdict(float)
        for rank, running_ns, workloads in zip(
            steps.ranks, steps.running_ns, self._staying, strict=True
        ):
            machine = rank.main.facts.machine
            work_ns[machine] += running_ns
            for workload in workloads:
                if (are_free or is_hopeful) and not workload.is_needed:
                    rivals[machine] += workload.unhindered_cores if are_free else workload.cores
                else:
                    work_ns[machine] += steps.mean_ns * workload.cores

        # The waits for a core are counted afresh. The scheduler shares the cores out evenly among
        # the threads that are ready to run.
        alone_ns = max(path_ns - steps.queued_ns, 1)

        def shared(machine: Machine) -> float:
            busy_ns = min(work_ns[machine], alone_ns)
            ready = work_ns[machine] / max(busy_ns, 1) + rivals[machine]
            step_ns = alone_ns + busy_ns * max(ready / machine.cores - 1, 0)
            return step_ns if are_free else min(step_ns, steps.mean_ns)

        return max([path_ns, *(shared(machine) for machine in work_ns if machine.cores)])

    def _driven(self) -> float:
        """The busiest thread that the trainer may come to wait for works this much of it."""
        shares = [workload.driven_share for workloads in self._staying for workload in workloads]
        return min(max(shares, default=0), 1)
