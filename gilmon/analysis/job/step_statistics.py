"""The steps of all ranks together: their spread, their mean and the slowest."""

from dataclasses import dataclass

import numpy as np

from gilmon.analysis.summary import (
    BlockedPlace,
    Holder,
    RankSummary,
    TimeSpent,
)
from gilmon.model import Ints

_WORST_STEPS = 20


@dataclass
class SlowStep:
    rank: int | None
    number: int
    time: TimeSpent
    holder: Holder | None
    blocked_at: BlockedPlace | None
    gc_ns: int


@dataclass
class StepStatistics:
    count: int
    # (p50, p99)
    duration_ns: tuple[float, float]
    gil_wait_ns: tuple[float, float]
    lost_ns: tuple[float, float]  # With the indirect wait.
    # Of a rank.
    total_ns: float
    mean: TimeSpent
    gil_share: float
    data_share: float
    gc_share: float
    collective_share: float
    worst: list[SlowStep]


def top_holders(rank: RankSummary) -> dict[int, Holder]:
    """For each row of the rank's steps that had any, the holder that cost it the most."""
    rows, holders, _ = rank.steps.caused
    return {
        row: rank.holders[holder] for row, holder in zip(rows[::-1], holders[::-1], strict=True)
    }


def step_statistics(ranks: list[RankSummary]) -> StepStatistics | None:
    ranks = [rank for rank in ranks if rank.steps.number]
    if not ranks:
        return None
    names = "number", "duration", "data", "gc", "running", "gil_wait", "indirect", "run_queue"
    number, duration, data, gc, running, wait, indirect, queued = (
        np.concatenate([getattr(rank.steps, column) for rank in ranks]) for column in names
    )
    lost = wait + indirect
    blocked = np.maximum(duration - running - lost - queued, 0)
    spent = np.stack((running, wait, indirect, queued, blocked), axis=1)
    ends = np.cumsum([len(rank.steps.number) for rank in ranks])
    # The ranks of a step take equally long, so each step is shown by the one that waited most.
    order = np.lexsort((-duration, -lost, number))
    distinct, firsts = np.unique(number[order], return_index=True)
    shown = order[firsts]
    worst = []
    for row in shown[np.argsort(-duration[shown], kind="stable")[:_WORST_STEPS]].tolist():
        index = int(np.searchsorted(ends, row, "right"))
        rank = ranks[index]
        own_row = row - int(ends[index]) + len(rank.steps.number)
        holder, time = top_holders(rank).get(own_row), TimeSpent(*spent[row].tolist())
        place = rank.places.get(rank.steps.blocked_at.get(own_row, -1))
        worst.append(SlowStep(rank.rank, int(number[row]), time, holder, place, int(gc[row])))

    def percentiles(values: Ints) -> tuple[float, float]:
        return float(np.percentile(values, 50)), float(np.percentile(values, 99))

    total = max(int(duration.sum()), 1)
    inside = sum(sum(rank.torch_syncs.inside) for rank in ranks)
    early = {step[0] for rank in ranks if rank.start_up for step in rank.start_up.steps}
    return StepStatistics(
        count=len(early.union(distinct.tolist())),
        duration_ns=percentiles(duration),
        gil_wait_ns=percentiles(wait),
        lost_ns=percentiles(lost),
        total_ns=total / len(ranks),
        mean=TimeSpent(*(spent.mean(axis=0)).tolist()),
        gil_share=int(lost.sum()) / total,
        data_share=int(data.sum()) / total,
        gc_share=int(gc.sum()) / total,
        collective_share=inside / total,
        worst=worst,
    )
