"""Reduces one rank to its summary."""

import numpy as np
from msgspec.structs import replace

from gilmon.analysis.rank import collectives, ops
from gilmon.analysis.rank.clipping import clipped, within
from gilmon.analysis.rank.collectives import Losses
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.gpu import gpu_idle
from gilmon.analysis.rank.holders import find_holders, who_blocks_whom
from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.rank.pools import find_pools
from gilmon.analysis.rank.start_up import loop_start
from gilmon.analysis.rank.starvation import most_starved
from gilmon.analysis.rank.step_figures import find_losses, step_figures, time_spent
from gilmon.analysis.rank.steps import (
    autograd_threads,
    find_steps,
    profiled_steps,
    training_threads,
)
from gilmon.analysis.rank.stop_requests import longest_request
from gilmon.analysis.summary import BlockedPlace, RankSummary, Selection, StartUp, StepFigures
from gilmon.intervals import FOREVER
from gilmon.model import Mask, Process, Rank, Steps

_PLACES_KEPT = 40


def summarize(rank: Rank, selection: Selection) -> RankSummary:
    steps = find_steps(rank)
    summary = _with_start_up_apart(rank, steps, selection)
    # Of the whole rank, as in a merge, or a merged trace would seem to need a second shift.
    summary.sync_ends = collectives.sync_ends(rank, steps)
    return summary


def _with_start_up_apart(rank: Rank, steps: Steps, selection: Selection) -> RankSummary:
    whole = rank.processes[0]
    training = training_threads(rank, steps) if len(steps) else None
    start = loop_start(whole, steps)
    later = within(steps, start, FOREVER)
    if start <= whole.start or (len(steps) and not len(later)):
        return _summarize(rank, steps, training, selection)
    early = _summarize(clipped(rank, 0, start), within(steps, 0, start), training, selection)
    lost_ns = max((victim.lost_ns for victim in early.main.victims), default=0)
    # In a block of the user's own choosing, a first step that is slow for the GIL is a step.
    if not whole.facts.is_whole_program and 2 * lost_ns > early.main.counted_ns:
        return _summarize(rank, steps, training, selection)

    summary = _summarize(clipped(rank, start, FOREVER), later, training, selection)
    before = {process.facts.pid: process for process in early.processes}
    for process in summary.processes:
        if first := before.pop(process.facts.pid, None):
            process.start, process.start_up_ns = first.start, first.counted_ns
            process.own_work_ns += first.own_work_ns
    # Workers that lived in start-up alone.
    summary.processes += (
        replace(gone, threads=[], victims=[], start_up_ns=gone.counted_ns)
        for gone in before.values()
    )
    figures = early.steps
    rows = zip(figures.number, figures.duration, figures.gil_wait, figures.indirect, strict=True)
    whole_steps = list(rows)[: len(steps) - len(later)]
    worst = max(early.holders, key=lambda holder: holder.cost_ns, default=None)
    is_contended = any(victim.is_contended for victim in early.main.victims)
    summary.start_up = StartUp(lost_ns, is_contended, worst, whole_steps)
    return summary


def _summarize(
    rank: Rank, steps: Steps, training: Mask | None, selection: Selection
) -> RankSummary:
    team = autograd_threads(rank) if training is None else training
    contentions = [
        Contention(rank.processes[0], _victims(rank.processes[0], selection, training), team)
    ]
    for worker in rank.processes[1:]:
        victims = _victims(worker, selection, None)
        contentions.append(Contention(worker, victims, np.zeros_like(victims)))
    main, indirect = contentions[0], Indirect(contentions, steps)
    found = [find_holders(indirect, index) for index in range(len(contentions))]
    processes = [
        contention.summary(indirect.losses(index) | {"caused_ns": found[index].by_thread})
        for index, contention in enumerate(contentions)
    ]
    places = indirect.places.summaries(indirect.by_place(indirect.waits))
    op_costs, followed = ops.op_costs(rank, main)
    losses, figures, stepping_tid = Losses.none(), StepFigures(), None
    if training is not None and len(steps):
        losses = find_losses(rank, indirect, training, places)
        figures = step_figures(steps, indirect, training, losses, found)
        figures.profiled = profiled_steps(rank, steps)
        stepping_tid = main.process.threads[steps.thread[-1]].tid
    return RankSummary(
        rank=rank.number,
        world_size=rank.world_size,
        processes=processes,
        # The training process's come first, so that its holders' numbers stay valid.
        holders=[holder for some in found for holder in some.holders],
        wait_sites=[
            site
            for contention in contentions
            for site in ops.wait_sites(contention, followed if contention is main else [])
        ],
        blocking=who_blocks_whom(main),
        flames=[some.flame for some in found],
        ops=op_costs,
        gpu=gpu_idle(rank, main, found[0]),
        steps=figures,
        torch_syncs=collectives.torch_syncs(rank, steps, losses),
        own_syncs=collectives.own_syncs(rank, steps, losses),
        ending=collectives.ending(rank, steps),
        time=time_spent(processes[0], stepping_tid, indirect),
        places=_longest(places),
        pools=find_pools(indirect),
        starved=most_starved(indirect.wakes, steps),
        pace=indirect.pace,
        helpers=indirect.workloads.helpers(steps, indirect.roots, indirect.suppliers),
        stop_request=longest_request(contentions),
    )


def _victims(process: Process, selection: Selection, training: Mask | None) -> Mask:
    if process.facts.is_worker and not selection.workers:
        return np.zeros(len(process.threads), bool)
    if selection.victim is not None:
        return np.array([selection.victim in thread.name for thread in process.threads], bool)
    return training if training is not None else np.ones(len(process.threads), bool)


def _longest(places: list[BlockedPlace]) -> dict[int, BlockedPlace]:
    ranked = sorted(enumerate(places), key=lambda pair: -pair[1].blocked_ns)
    return {number: place for number, place in ranked[:_PLACES_KEPT] if place.blocked_ns >= 1}
