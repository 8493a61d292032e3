"""The steps of all ranks together: what they took, and what they would take after a fix."""

from typing import NamedTuple

import numpy as np

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.experiments import measuring, narrowed
from gilmon.analysis.summary import BlockedPlace, Holder, RankSummary, TimeSpent
from gilmon.analysis.what_if import Removal, WhatIf, without_the_gil
from gilmon.model import Experiment
from gilmon.sites import Frame

_STRETCHES = 10
_WORST_STEPS = 20
_PROJECTED_SIZES = (8, 64, 512, 4096)


class SlowStep(NamedTuple):
    """What one rank did in one step."""

    rank: int | None
    number: int
    time: TimeSpent
    holder: Holder | None
    blocked_at: BlockedPlace | None
    ran_at: tuple[Frame, ...]
    gc_ns: int

    @classmethod
    def of(cls, rank: RankSummary, row: int) -> "SlowStep":
        steps = rank.steps
        columns = steps.running, steps.gil_wait, steps.indirect, steps.run_queue, steps.device
        running, gil, indirect, queued, device = parts = [column[row] for column in columns]
        blocked = max(steps.duration[row] - sum(parts), 0)
        time = TimeSpent(running, gil, indirect, queued, blocked, device)
        place = rank.places.get(steps.blocked_at.get(row, -1))
        causes = rank.top_holder(row), place, steps.ran_at.get(row, ()), steps.gc[row]
        return cls(rank.rank, steps.number[row], time, *causes)


def _time_with_others(rank: RankSummary) -> list[int]:
    """Where that is not known, the whole step stands for it."""
    inside = {s: ns for syncs in rank.syncs for s, ns in zip(syncs.step, syncs.inside, strict=True)}
    return list(map(inside.get, rank.steps.number, rank.steps.duration))


def in_step(ranks: list[RankSummary], number: int) -> list[SlowStep]:
    took_it = (rank for rank in ranks if number in rank.steps.number)
    return [SlowStep.of(rank, rank.steps.number.index(number)) for rank in took_it]


class StepStatistics:
    def __init__(self, ranks: list[RankSummary]) -> None:
        ranks = [rank for rank in ranks if rank.steps.number]
        names = "number", "duration", "data", "gc", "running", "gil_wait", "indirect", "run_queue"
        number, duration, data, gc, running, wait, indirect, queued = (
            np.concatenate([getattr(rank.steps, column) for rank in ranks]) for column in names
        )
        delay = np.concatenate([rank.steps.delay for rank in ranks])
        device = np.concatenate([rank.steps.device for rank in ranks])
        lost = wait + indirect
        blocked = np.maximum(duration - running - lost - queued - device, 0)
        spent = np.stack((running, wait, indirect, queued, blocked, device), axis=1)
        self.mean = TimeSpent(*spent.mean(axis=0).tolist())
        # Each of these has the median and the 99th percentile.
        self.duration_ns: list[float] = np.percentile(duration, (50, 99)).tolist()
        self.gil_wait_ns: list[float] = np.percentile(wait, (50, 99)).tolist()
        self.waited_ns: list[float] = np.percentile(lost, (50, 99)).tolist()
        total_ns = max(int(duration.sum()), 1)
        self.ns_of_a_rank = total_ns / len(ranks)
        self.data_share = min(int(data.sum()) / total_ns, 1)
        self.gc_share = min(int(gc.sum()) / total_ns, 1)
        # The long collections are a holder's, and these are the others.
        self.brief_gc_share = min(int((gc - delay).clip(0).sum()) / total_ns, 1)
        self.collective_share = min(sum(sum(r.syncs[0].inside) for r in ranks) / total_ns, 1)

        # The ranks of a step take equally long, so each is shown by the one that came last to the
        # others, or else by the one that waited most.
        inside = np.concatenate([_time_with_others(rank) for rank in ranks])
        order = np.lexsort((-duration, -lost - delay, inside - duration, number))
        distinct, firsts = np.unique(number[order], return_index=True)
        # This is the standard error of the mean step. It comes from stretches of steps, since
        # neighbours are not independent.
        lengths = duration[order[firsts]]
        means = [part.mean() for part in np.array_split(lengths, min(len(lengths), _STRETCHES))]
        self.error_ns = float(np.std(means) / np.sqrt(max(len(means) - 1, 1)))
        early = {step[0] for rank in ranks if rank.start_up for step in rank.start_up.steps}
        self.count = len(early.union(distinct.tolist()))
        starts = np.cumsum([0, *(len(rank.steps.number) for rank in ranks)])
        self.worst: list[SlowStep] = []
        for row in order[firsts][
            np.argsort(-duration[order[firsts]], kind="stable")[:_WORST_STEPS]
        ]:
            index = int(np.searchsorted(starts, row, "right")) - 1
            self.worst.append(SlowStep.of(ranks[index], int(row - starts[index])))


class Estimates:
    """The questions that a report asks of the what-if. Its figures are means over the steps."""

    def __init__(
        self, what_if: WhatIf, culprits: list[Culprit], experiments: list[Experiment]
    ) -> None:
        self.step = what_if.steps.mean_ns
        self.top = next((culprit for culprit in culprits if culprit.site.is_known), None)
        fix, sure = self.top.removals() if self.top else [Removal({})] * 2
        self.without_top_holder = step = what_if(fix).step
        if len(sure.shares) < len(fix.shares):
            self.without_top_holder = step._replace(cautious=what_if(sure).step.cautious)
        self.without_gil_wait = what_if.without_anything.step
        # This took the top holder's whole thread away, and replaces the estimate.
        self.measured = self.top and measuring(experiments, self.top)
        if self.measured:
            self.without_top_holder = measured = narrowed(step, self.step, self.measured)
            best, cautious = map(min, measured[:2], self.without_gil_wait[:2])
            others_ns = sum(c.cost_ns for c in culprits if not measuring([self.measured], c))
            best = max(best, measured.best - others_ns / len(what_if.steps.numbers))
            self.without_gil_wait = self.without_gil_wait._replace(best=best, cautious=cautious)
        free = what_if(without_the_gil(what_if.ranks))
        is_free_already = any(rank.main.facts.never_had_a_gil for rank in what_if.ranks)
        self.free_threaded = None if is_free_already else free.step
        if self.measured and self.free_threaded:
            best, cautious = (max(ns, self.without_gil_wait.best) for ns in free.step[:2])
            self.free_threaded = free.step._replace(best=best, cautious=cautious)
        waits = np.sort(what_if.steps.held_up[np.isfinite(what_if.steps.held_up)])
        # This share of the wait would remain on a free-threaded build.
        self.lasting_share = float((waits.sum() - np.nansum(free.saved)) / max(waits.sum(), 1))
        # An average rank loses this itself, which the job's loss can far exceed. On more ranks, a
        # step loses the worst of their waits, which each is taken to draw from those seen.
        self.own_wait = float(waits.mean())
        share = np.arange(len(waits) + 1) / len(waits)
        sizes = [size for size in _PROJECTED_SIZES if size > len(what_if.steps.ranks)][:3]
        self.projection = [(size, float(waits @ np.diff(share**size))) for size in sizes]
