"""What the steps would take without the waits, and what they would cost on more ranks."""

from dataclasses import dataclass

import numpy as np

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.stragglers import step_matrix
from gilmon.analysis.summary import RankSummary
from gilmon.model import Floats, Ints

_PROJECTED_SIZES = (8, 64, 512, 4096)


@dataclass
class Estimates:
    """Means over the steps, in nanoseconds."""

    step: float
    without_top_holder: float
    without_gil_wait: float
    # What an average rank loses itself, which the job's loss can far exceed.
    own_wait: float
    # (ranks, what the job would lose in each step)
    projection: list[tuple[int, float]]


def estimate(ranks: list[RankSummary], top: Culprit | None, first_step: int) -> Estimates | None:
    stepping = {index: rank for index, rank in enumerate(ranks) if rank.steps.number}
    if not stepping:
        return None
    steps = np.unique(np.concatenate([rank.steps.number for rank in stepping.values()]))

    def matrix(column: str) -> Floats:
        rows = [(rank.steps.number, getattr(rank.steps, column)) for rank in stepping.values()]
        return step_matrix(steps, rows)

    duration, wait = matrix("duration"), matrix("gil_wait")
    by_top = np.zeros_like(duration)
    rows = {index: row for row, index in enumerate(stepping)}
    for rank_index, holder_index in top.members if top else []:
        if rank_index in rows:
            table = ranks[rank_index].steps
            step, holder, caused = (np.array(column, np.int64) for column in table.caused)
            own = holder == holder_index
            columns = np.searchsorted(steps, np.array(table.number)[step[own]])
            by_top[rows[rank_index], columns] += caused[own]

    slack = _slack(list(stepping.values()), steps)
    steady = steps >= first_step
    duration, wait, by_top = duration[:, steady], wait[:, steady], by_top[:, steady]
    slack = slack if slack is None else slack[:, steady]
    typical = np.nanmean(duration, axis=0)

    def without(saved: Floats) -> float:
        # A step ends with its slowest rank, so it gains the least that any rank can give.
        gain = np.nanmin(saved + slack, axis=0) if slack is not None else np.nanmean(saved, axis=0)
        return float(np.maximum(typical - gain, 0).mean())

    return Estimates(
        step=float(typical.mean()),
        without_top_holder=without(np.where(np.isnan(duration), np.nan, by_top)),
        without_gil_wait=without(wait),
        own_wait=float(np.nanmean(wait)),
        projection=_project(wait[np.isfinite(wait)], len(stepping)),
    )


def _slack(ranks: list[RankSummary], steps: Ints) -> Floats | None:
    """How long each rank waited for the last one in each step; None if they do not synchronise."""
    if len(ranks) < 2:
        return None
    by_torch = step_matrix(steps, [(r.torch_syncs.step, r.torch_syncs.inside) for r in ranks])
    by_marks = step_matrix(steps, [(r.own_syncs.step, r.own_syncs.inside) for r in ranks])
    torch_knows_more = np.isfinite(by_torch).sum(axis=0) >= np.isfinite(by_marks).sum(axis=0)
    inside = np.where(torch_knows_more, by_torch, by_marks)
    if not np.isfinite(inside).any():
        return None
    slack: Floats = np.nan_to_num(inside - np.fmin.reduce(inside, axis=0))
    return slack


def _project(waits: Floats, size: int) -> list[tuple[int, float]]:
    """The expected worst of N ranks' waits, if each rank draws independently from those seen."""
    ordered = np.sort(waits)
    share = np.arange(len(ordered) + 1) / len(ordered)
    return [(n, float(ordered @ np.diff(share**n))) for n in _PROJECTED_SIZES if n > size][:3]
