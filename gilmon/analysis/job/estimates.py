"""What the steps would take without the waits, and what they would cost on more ranks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.free_threading import lasting_share, on_the_cores
from gilmon.analysis.job.stragglers import step_matrix
from gilmon.analysis.job.thread_roles import role_key
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import Helper, RankSummary
from gilmon.model import Floats, Ints, Machine
from gilmon.sites import stage_frame

_PROJECTED_SIZES = (8, 64, 512, 4096)
_CALM_SHARE, _STALLED_SHARE, _FEWEST_TO_COMPARE = 0.02, 0.25, 5
# Any more is taken for work that the stalled steps had to do anyway.
_MOST_SLOWING = 1.1
_NOTICEABLY_LONGER = 1.02


@dataclass
class Range:
    """The two differ where the trainer may come to wait for a thread or a GPU instead."""

    best: float
    cautious: float
    # What would keep the step from getting shorter still, if not the trainer's own path.
    limit: Literal["", "cores", "helper"] = ""


@dataclass
class Estimates:
    """Means over the steps, in nanoseconds."""

    step: float
    without_top_holder: Range
    # Whether the other lines of its function go with it.
    top_is_a_loop: bool
    without_gil_wait: Range
    # On a free-threaded build, if this was none.
    free_threaded: Range | None
    # How much of the wait would remain there.
    lasting_share: float
    # What an average rank loses itself, which the job's loss can far exceed.
    own_wait: float
    # (ranks, what the job would lose in each step)
    projection: list[tuple[int, float]]


def estimate(ranks: list[RankSummary], culprits: list[Culprit]) -> Estimates | None:
    mended = _mended_together([culprit for culprit in culprits if culprit.site.cause != "unknown"])
    top = next(iter(mended), None)
    stepping = {index: rank for index, rank in enumerate(ranks) if rank.steps.number}
    if not stepping:
        return None
    steps = np.unique(np.concatenate([rank.steps.number for rank in stepping.values()]))

    def matrix(column: str) -> Floats:
        rows = [(rank.steps.number, getattr(rank.steps, column)) for rank in stepping.values()]
        return step_matrix(steps, rows)

    duration, wait = matrix("duration"), matrix("lost")
    by_top = np.zeros_like(duration)
    rows = {index: row for row, index in enumerate(stepping)}
    for rank_index, holder_index in (member for culprit in mended for member in culprit.members):
        if rank_index in rows:
            table = ranks[rank_index].steps
            step, holder, caused = (np.array(column, np.int64) for column in table.caused)
            own = holder == holder_index
            columns = np.searchsorted(steps, np.array(table.number)[step[own]])
            by_top[rows[rank_index], columns] += caused[own] * _with_hand_off(ranks[rank_index])

    slack = _slack(list(stepping.values()), steps)
    typical = np.nanmean(duration, axis=0)
    running = matrix("running")
    cores = np.nan_to_num(running).sum(axis=1) / max(typical.sum(), 1)
    slowing = _slowing(running, wait, duration)

    def shortened(saved: Floats, absorbed: list[float]) -> float:
        most = np.maximum(np.nansum(wait, axis=1) - absorbed, 0)
        saved = saved * np.minimum(most / np.maximum(np.nansum(saved, axis=1), 1), 1)[:, None]
        saved = saved * slowing
        # A step ends with its slowest rank, so it gains the least that any rank can give.
        gain = np.nanmin(saved + slack, axis=0) if slack is not None else np.nanmean(saved, axis=0)
        return float(np.maximum(typical - gain, 0).mean())

    paces = [rank.pace for rank in stepping.values()]

    def on_the_path(saved: Floats) -> Range:
        return Range(
            best=shortened(saved, [pace.absorbed_ns for pace in paces]),
            cautious=shortened(saved, [pace.perhaps_absorbed_ns for pace in paces]),
        )

    def without(saved: Floats) -> Range:
        path = on_the_path(saved)
        if path.best > _NOTICEABLY_LONGER * shortened(saved, [0] * len(paces)):
            path.limit = "helper"
        return _limited(path, float(typical.mean()), [*stepping.values()], cores, top)

    def free_threaded(saved: Floats) -> Range:
        step, path, stepped = float(typical.mean()), on_the_path(saved), [*stepping.values()]
        # The waits for a core are counted afresh, from what the threads would then need.
        queued = np.nan_to_num(matrix("run_queue")).mean()
        best, cautious = (
            max(end, on_the_cores(max(end - queued, 0), step, stepped, cores.tolist()))
            for end in (path.best, path.cautious)
        )
        cautious = max(cautious, step * _driven_share(stepped, lambda _: False))
        return Range(best, cautious, "cores" if best > _NOTICEABLY_LONGER * path.best else "")

    lasting = np.array([lasting_share(rank) for rank in stepping.values()])
    had_no_gil = any(rank.main.facts.never_had_a_gil for rank in ranks)
    return Estimates(
        step=float(typical.mean()),
        without_top_holder=without(np.minimum(by_top, wait)),
        top_is_a_loop=len(mended) > 1,
        without_gil_wait=without(wait),
        free_threaded=None if had_no_gil else free_threaded(wait * (1 - lasting[:, None])),
        lasting_share=float(lasting @ np.nansum(wait, axis=1) / max(np.nansum(wait), 1)),
        own_wait=float(np.nanmean(wait)),
        projection=_project(wait[np.isfinite(wait)], len(stepping)),
    )


def _mended_together(culprits: list[Culprit]) -> list[Culprit]:
    """The top one. A loop of Python code has a row for each line, and a fix takes them all."""

    def loop(culprit: Culprit) -> object:
        site = culprit.site
        frame = stage_frame(site.stack) if site.cause == "python" and site.own_frame else None
        thread = role_key(culprit.holder.worker, culprit.holder.thread)
        return (thread, frame.file, frame.function) if frame and not site.is_import else culprit

    top = next(map(loop, culprits), None)
    return [culprit for culprit in culprits if loop(culprit) == top]


def _slowing(running: Floats, wait: Floats, duration: Floats) -> float:
    """What a wait costs, as a multiple of its length. A thread comes back from it to cold caches,
    which shows where stalled steps run for longer than calm ones."""
    is_calm, is_stalled = wait <= _CALM_SHARE * duration, wait >= _STALLED_SHARE * duration
    if min(is_calm.sum(), is_stalled.sum()) < _FEWEST_TO_COMPARE:
        return 1
    excess = (running[is_stalled] - running[is_calm].mean()).sum()
    return float(np.clip(1 + excess / max(wait[is_stalled].sum(), 1), 1, _MOST_SLOWING))


def _with_hand_off(rank: RankSummary) -> float:
    """A wait that does not happen has no hand-off either."""
    lost_ns = sum(t.lost_ns for process in rank.processes for t in process.threads if t.is_victim)
    return max(lost_ns / max(sum(holder.cost_ns for holder in rank.holders), 1), 1)


def _limited(
    path: Range, step: float, ranks: list[RankSummary], running: Floats, mended: Culprit | None
) -> Range:
    """No step is shorter than its work takes on the cores."""

    def goes_away(helper: Helper) -> bool:
        if mended is None or mended.site.is_collector or helper.is_needed:
            return False
        holder = mended.holder
        return (helper.role, helper.is_in_worker) == (
            thread_role(holder.thread),
            bool(holder.worker),
        )

    used: dict[Machine, float] = defaultdict(float)
    for rank, own in zip(ranks, running.tolist(), strict=True):
        cores = own + sum(helper.cores for helper in rank.helpers if not goes_away(helper))
        used[rank.main.facts.machine] += cores
    on_cores = max((cores / m.cores for m, cores in used.items() if m.cores), default=0)
    floor = step * min(on_cores, 1)
    best = max(path.best, floor)
    limit = "cores" if floor > path.best else path.limit
    return Range(best, max(best, path.cautious, step * _driven_share(ranks, goes_away)), limit)


def _driven_share(ranks: list[RankSummary], goes_away: Callable[[Helper], bool]) -> float:
    """How much of a step the busiest thread or GPU works that the trainer may come to wait for."""
    helpers = [helper for rank in ranks for helper in rank.helpers if not goes_away(helper)]
    driven = max((helper.driven_share for helper in helpers), default=0)
    # The profiler may have seen only some of the steps, and on several ranks a GPU also counts as
    # busy while it waits for the others.
    if len(ranks) == 1 and (gpu := ranks[0].gpu):
        driven = max(driven, 1 - gpu.idle_ns / max(gpu.span_ns, 1))
    return min(driven, 1)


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
