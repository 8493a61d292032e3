"""Reduces one rank to its summary."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from msgspec.structs import replace

from gilmon.activities import Activity
from gilmon.analysis.rank import collectives, ops
from gilmon.analysis.rank.clipping import clipped, with_facts_of, within
from gilmon.analysis.rank.collectives import Losses
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.gpu import gpu_idle
from gilmon.analysis.rank.holders import find_holders, who_blocks_whom
from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.rank.loops import find_loops, serving_start, serving_threads, working_threads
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
from gilmon.analysis.rank.windows import bounds
from gilmon.analysis.summary import (
    BlockedPlace,
    Ending,
    RankSummary,
    Selection,
    StartUp,
    StepFigures,
    identity_of,
)
from gilmon.intervals import FOREVER, Coverage
from gilmon.model import Mask, Process, Rank, Steps

_PLACES_KEPT = 40


@dataclass(frozen=True)
class Stretch:
    """A rank, cut down to the time that a report is about."""

    rank: Rank
    # With any parts of steps at its two ends, and without them.
    steps: Steps
    whole_steps: Steps
    training: Mask | None
    follows_start_up: bool = False


def has_window(rank: Rank, selection: Selection) -> bool:
    return selection.window is None or bool(bounds(selection.window, rank, find_steps(rank)))


def summarize(rank: Rank, selection: Selection) -> RankSummary:
    steps = find_steps(rank)
    stretch, early = counted_stretch(rank, steps, selection)
    summary = _summarize(stretch, selection)
    if early is not None:
        _add_start_up(summary, early)
    # Of the whole rank, as in a merge, or a merged trace would seem to need a second shift.
    summary.sync_ends = collectives.sync_ends(rank, steps)
    summary.identity = identity_of(rank.processes[0])
    summary.recorded_until = rank.processes[0].end
    if summary.main.end < summary.recorded_until:
        summary.ending = Ending(summary.ending.idle_ns, is_cut_off=True)
    return summary


def counted_stretch(
    rank: Rank, steps: Steps, selection: Selection
) -> tuple[Stretch, RankSummary | None]:
    """Also the summary of its start-up, if that is left out. From a given second, all counts."""
    whole, training = rank.processes[0], training_threads(rank, steps) if len(steps) else None
    start, end = (selection.window and bounds(selection.window, rank, steps)) or (0, FOREVER)

    def cut(since: int, until: int) -> Stretch:
        part = clipped(rank, since, until)
        inside = steps[(steps.start >= since) & (steps.end <= until)]
        part = with_facts_of(part, rank) if selection.window else part
        return Stretch(part, within(steps, since, until), inside, training)

    serving = None if len(steps) else serving_start(rank)
    begins = serving or loop_start(whole, steps)
    has_own_start = selection.window is not None and selection.window.seconds[0] is not None
    if has_own_start or not max(whole.start, start) < begins < end:
        return cut(start, end), None
    early, later = cut(start, begins), cut(begins, end)
    # Start-up can end inside a step, which then counts from there.
    whole_steps = within(steps[steps.end <= end], begins, end)
    later = Stretch(later.rank, later.steps, whole_steps, training, follows_start_up=True)
    if len(steps) and not len(later.steps):
        return cut(start, end), None
    summary = _summarize(early, selection)
    lost_ns = max((victim.lost_ns for victim in summary.main.victims), default=0)
    # In a block of the user's own choosing, a first step that is slow for the GIL is a step.
    if not (serving or whole.facts.is_whole_program) and 2 * lost_ns > summary.main.counted_ns:
        return cut(start, end), None
    return later, summary


def _add_start_up(summary: RankSummary, early: RankSummary) -> None:
    before = {process.facts.pid: process for process in early.processes}
    for process in summary.processes:
        if first := before.pop(process.facts.pid, None):
            process.start, process.start_up_ns = first.start, first.counted_ns
            process.unrecorded_ns += first.unrecorded_ns
            process.own_work_ns += first.own_work_ns
    # Workers that lived in start-up alone.
    summary.processes += (
        replace(gone, threads=[], victims=[], start_up_ns=gone.counted_ns)
        for gone in before.values()
    )
    figures = early.steps
    rows = zip(figures.number, figures.duration, figures.gil_wait, figures.indirect, strict=True)
    lost_ns = max((victim.lost_ns for victim in early.main.victims), default=0)
    worst = max(early.holders, key=lambda holder: holder.cost_ns, default=None)
    is_contended = any(victim.is_contended for victim in early.main.victims)
    froze_ns = max((loop.longest_ns for loop in early.loops), default=0)
    summary.start_up = StartUp(lost_ns, is_contended, worst, list(rows), froze_ns)


def contentions_of(stretch: Stretch, selection: Selection) -> list[Contention]:
    (main, *workers), training = stretch.rank.processes, stretch.training
    team = autograd_threads(stretch.rank) if training is None else training
    contentions = [Contention(main, _victims(main, selection, training), team)]
    for worker in workers:
        # A server's workers are the ones that serve.
        serves = training is None and serving_threads(worker).any()
        victims = _victims(worker, replace(selection, workers=selection.workers or serves), None)
        contentions.append(Contention(worker, victims, np.zeros_like(victims)))
    return contentions


def _summarize(stretch: Stretch, selection: Selection) -> RankSummary:
    rank, steps, training = stretch.rank, stretch.whole_steps, stretch.training
    # A step with a gap in it would look calm, and may be several steps.
    unrecorded = rank.processes[0].activities.of_kind(Activity.UNRECORDED)
    steps = steps[Coverage(unrecorded).within(steps) == 0]
    contentions = contentions_of(stretch, selection)
    main, indirect = contentions[0], Indirect(contentions, stretch.steps)
    found = [find_holders(indirect, index) for index in range(len(contentions))]
    processes = [
        contention.summary(indirect.losses(index) | {"caused_ns": found[index].by_thread})
        for index, contention in enumerate(contentions)
    ]
    if training is None:
        for contention, process in zip(contentions, processes, strict=True):
            serving = compress(contention.process.threads, serving_threads(contention.process))
            tids = {thread.tid for thread in serving}
            for victim in process.victims:
                victim.serves = victim.tid in tids
    places = indirect.places.summaries(indirect.by_place(indirect.waits))
    op_costs, followed = ops.op_costs(rank, main)
    losses, figures, stepping_tid = Losses.none(), StepFigures(), None
    if training is not None and len(steps):
        losses = find_losses(rank, indirect, training, places)
        figures = step_figures(steps, indirect, training, losses, found)
        figures.profiled = profiled_steps(rank, steps)
    if len(stretch.steps):
        stepping_tid = main.process.threads[stretch.steps.thread[-1]].tid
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
        loops=[
            loop
            for contention in contentions
            for loop in find_loops(
                contention, steps if contention is main else Steps.empty(), stretch.follows_start_up
            )
        ],
    )


def _victims(process: Process, selection: Selection, training: Mask | None) -> Mask:
    if process.facts.is_worker and not selection.workers:
        return np.zeros(len(process.threads), bool)
    if selection.victim is not None:
        return np.array([selection.victim in thread.name for thread in process.threads], bool)
    return working_threads(process) if training is None else training


def _longest(places: list[BlockedPlace]) -> dict[int, BlockedPlace]:
    ranked = sorted(enumerate(places), key=lambda pair: -pair[1].blocked_ns)
    return {number: place for number, place in ranked[:_PLACES_KEPT] if place.blocked_ns >= 1}
