"""Answers what a job would gain if some of its waits were removed.

A step is first shortened by the removed waits in it. Then the limits apply in turn: a slower
thread, a slower rank, the cores, and a thread or a GPU that the trainer may come to wait for.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import FIXES_BY_STEP, Holder, RankSummary, ThreadSummary, Workload
from gilmon.intervals import by_step, sum_by
from gilmon.model import Floats, Machine

# A limit is named if it makes the step this much longer.
_NOTICEABLY_LONGER = 1.02


class Removal(NamedTuple):
    # This share of each holder's cost goes, and the share `rest` of all other waiting.
    shares: Mapping[Holder, float]
    rest: float = 0
    # This holder's threads no longer need the cores, unless the trainer needs their work.
    moved: Holder | None = None
    # The threads no longer take turns, and so compete for the cores.
    frees_threads: bool = False


EVERYTHING = Removal({}, rest=1)


class Spared(NamedTuple):
    """The time for which a thread would no longer be held up. The cautious end leaves out hand-off,
    in which nobody was in its way."""

    best: float
    cautious: float
    is_contention: bool


class Step(NamedTuple):
    """The mean step. The ends differ where the recording cannot tell what would limit it."""

    best: float
    cautious: float
    # This would keep it from getting shorter still, if not the trainer's own path.
    limit: Literal["", "cores", "supplier"]


class WhatIf:
    """Call it with a removal. Its matrices have a row for each rank that steps."""

    def __init__(self, ranks: list[RankSummary]) -> None:
        self.ranks = ranks
        self.stepping = [index for index, rank in enumerate(ranks) if rank.steps.number]
        self._figures = [ranks[index].steps for index in self.stepping]
        self.steps = np.unique([number for figures in self._figures for number in figures.number])

    def __call__(self, removed: Removal) -> "Outcome":
        return Outcome(self, removed)

    def matrix(self, column: str) -> Floats:
        return by_step(self.steps, [(f.number, getattr(f, column)) for f in self._figures])

    @cached_property
    def lost(self) -> Floats:
        return self.matrix("gil_wait") + self.matrix("indirect")

    @cached_property
    def durations(self) -> Floats:
        durations: Floats = np.nanmean(self.matrix("duration"), axis=0)
        return durations

    @cached_property
    def running_ns(self) -> list[float]:
        """Returns the time on a CPU of each rank's trainer in a mean step."""
        running_ns: list[float] = np.nan_to_num(self.matrix("running")).mean(axis=1).tolist()
        return running_ns

    @cached_property
    def slowing(self) -> float:
        """A wait costs this multiple of its length, since caches go cold in it."""
        duration = self.matrix("duration")
        running = self.matrix("running")
        is_calm = self.lost <= guess.CALM_STEP_SHARE * duration
        is_stalled = self.lost >= guess.STALLED_STEP_SHARE * duration
        if not (compared := min(is_calm.sum(), is_stalled.sum())):
            return 1
        excess = (running[is_stalled] - running[is_calm].mean()).sum()
        extra = np.clip(excess / max(self.lost[is_stalled].sum(), 1), 0, guess.MOST_SLOWING)
        return float(1 + extra * guess.ramp(compared, 1, guess.STEPS_TO_COMPARE))

    @cached_property
    def slack(self) -> Floats | None:
        """Returns how long each rank waited for the last one, or None if they never meet."""
        by_torch, by_marks = (
            by_step(self.steps, [(syncs.step, syncs.inside) for syncs in way])
            for way in zip(*(self.ranks[index].syncs for index in self.stepping), strict=True)
        )
        torch_knows_more = np.isfinite(by_torch).sum(axis=0) >= np.isfinite(by_marks).sum(axis=0)
        inside = np.where(torch_knows_more, by_torch, by_marks)
        if len(inside) < 2 or not np.isfinite(inside).any():
            return None
        slack: Floats = np.nan_to_num(inside - np.fmin.reduce(inside, axis=0))
        return slack


class Outcome:
    """Works out only what is asked of it, so it is cheap enough to rank all holders by."""

    def __init__(self, what_if: WhatIf, removed: Removal) -> None:
        self._job = what_if
        self._removed = removed

    @property
    def blamed_ns(self) -> float:
        """The named holders would cause this much less waiting."""
        return sum(holder.cost_ns * share for holder, share in self._removed.shares.items())

    @cached_property
    def _shares(self) -> list[Floats]:
        """Returns for each rank the removed share of each fix up to NO_FIX, and then of all."""
        removed = self._removed
        found = []
        for rank in self._job.ranks:
            holders = rank.holders if removed.shares else []
            fix = np.array([min(holder.fix_number, FIXES_BY_STEP) for holder in holders], np.int64)
            cost = np.array([holder.cost_ns for holder in holders])
            gone = cost * [removed.shares.get(holder, removed.rest) for holder in holders]
            of_fix, gone_of_fix = (sum_by(fix, ns, FIXES_BY_STEP + 1) for ns in (cost, gone))
            # What kept no victim waiting has no holder, so only a removal of everything has it.
            unknown = 0 if removed.frees_threads else removed.rest
            shares = np.where(of_fix > 0, gone_of_fix / np.maximum(of_fix, 1e-9), unknown)
            of_all = gone.sum() / cost.sum() if cost.any() else removed.rest
            found.append(np.append(shares, (removed.rest, of_all)))
        return found

    def spared(self, rank: int, thread: ThreadSummary) -> Spared:
        """`rank` is an index into the job's ranks."""
        share = float(self._shares[rank][-1])
        kept_ns = share * thread.kept_ns
        is_contention = guess.is_contention(kept_ns, share * thread.longest_kept_ns, thread.life_ns)
        return Spared(share * (thread.waited_ns + thread.indirect_ns), kept_ns, is_contention)

    @cached_property
    def saved(self) -> Floats:
        """Returns the removed waits of each step. A wait that does not happen has no hand-off."""
        rows = []
        for index in self._job.stepping:
            figures = self._job.ranks[index].steps
            step, fix, caused = (np.array(column, np.int64) for column in figures.caused)
            total = sum_by(step, caused, len(figures.number))
            gone = sum_by(step, caused * self._shares[index][fix], len(figures.number))
            share = np.where(total > 0, gone / np.maximum(total, 1), self._removed.rest)
            rows.append((figures.number, share))
        return self._job.lost * by_step(self._job.steps, rows)

    @cached_property
    def step(self) -> Step:
        ranks = [self._job.ranks[index] for index in self._job.stepping]
        before = float(self._job.durations.mean())
        best = self._on_the_path([rank.slack.absorbed_ns for rank in ranks])
        cautious = self._on_the_path([rank.slack.perhaps_absorbed_ns for rank in ranks])
        limit: Literal["", "cores", "supplier"] = ""
        if best > _NOTICEABLY_LONGER * self._on_the_path([0] * len(ranks)):
            limit = "supplier"
        on_cores = self._on_the_cores(best, before, ranks)
        if on_cores > _NOTICEABLY_LONGER * best:
            limit = "cores"
        cautious = max(self._on_the_cores(cautious, before, ranks), before * self._driven(ranks))
        return Step(on_cores, max(on_cores, cautious), limit)

    def _on_the_path(self, absorbed_ns: list[float]) -> float:
        job = self._job
        saved = self.saved
        most = np.maximum(np.nansum(job.lost, axis=1) - absorbed_ns, 0)
        share = np.minimum(most / np.maximum(np.nansum(saved, axis=1), 1), 1)
        saved = saved * share[:, None] * job.slowing
        # A step ends with its slowest rank, so it gains the least that any rank can give.
        gain = np.nanmean(saved, 0) if job.slack is None else np.nanmin(saved + job.slack, axis=0)
        return float(np.maximum(job.durations - gain, 0).mean())

    def _staying(self, rank: RankSummary) -> list[Workload]:
        moved = self._removed.moved
        if moved is None or moved.site.is_collector:
            return rank.workloads
        gone = thread_role(moved.thread), bool(moved.worker)
        return [w for w in rank.workloads if w.is_needed or (w.role, w.is_in_worker) != gone]

    def _on_the_cores(self, path_ns: float, before_ns: float, ranks: list[RankSummary]) -> float:
        """No step is shorter than its work takes on the cores."""
        are_free = self._removed.frees_threads
        work_ns: dict[Machine, float] = defaultdict(float)
        rivals: dict[Machine, float] = defaultdict(float)
        for rank, running_ns in zip(ranks, self._job.running_ns, strict=True):
            machine = rank.main.facts.machine
            work_ns[machine] += running_ns
            for workload in self._staying(rank):
                if are_free and not workload.is_needed:
                    rivals[machine] += workload.unhindered_cores
                else:
                    work_ns[machine] += before_ns * workload.cores
        machines = [machine for machine in work_ns if machine.cores]
        if not are_free:
            return max([path_ns, *(min(work_ns[m] / m.cores, before_ns) for m in machines)])

        # The waits for a core are counted afresh. The scheduler shares the cores out evenly among
        # the threads that are ready to run.
        alone_ns = max(path_ns - np.nan_to_num(self._job.matrix("run_queue")).mean(), 0)

        def shared(machine: Machine) -> float:
            busy_ns = min(work_ns[machine], alone_ns)
            ready = work_ns[machine] / max(busy_ns, 1) + rivals[machine]
            return float(alone_ns + busy_ns * max(ready / machine.cores - 1, 0))

        return max([path_ns, *map(shared, machines)])

    def _driven(self, ranks: list[RankSummary]) -> float:
        """The busiest thread or GPU that the trainer may come to wait for works this much of it."""
        shares = [workload.driven_share for rank in ranks for workload in self._staying(rank)]
        # The profiler may have seen only some of the steps, and on several ranks a GPU also counts
        # as busy while it waits for the others.
        if len(ranks) == 1 and (gpu := ranks[0].gpu):
            shares.append(1 - gpu.idle_ns / max(gpu.span_ns, 1))
        return min(max(shares, default=0), 1)
