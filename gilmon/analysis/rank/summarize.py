"""Reduces one rank to its summary."""

import numpy as np

from gilmon.analysis.rank import collectives, ops
from gilmon.analysis.rank.collectives import Losses
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.gpu import gpu_idle
from gilmon.analysis.rank.holders import find_holders, who_blocks_whom
from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.rank.pools import find_pools
from gilmon.analysis.rank.starvation import most_starved
from gilmon.analysis.rank.step_figures import find_losses, step_figures, time_spent
from gilmon.analysis.rank.steps import autograd_threads, find_steps, training_threads
from gilmon.analysis.summary import BlockedPlace, RankSummary, Selection, StepFigures
from gilmon.model import Mask, Process, Rank

_PLACES_KEPT = 40


def summarize(rank: Rank, selection: Selection) -> RankSummary:
    steps = find_steps(rank)
    training = training_threads(rank, steps) if len(steps) else None
    team = autograd_threads(rank) if training is None else training
    contentions = [
        Contention(rank.processes[0], _victims(rank.processes[0], selection, training), team)
    ]
    for worker in rank.processes[1:]:
        victims = _victims(worker, selection, None)
        contentions.append(Contention(worker, victims, np.zeros_like(victims)))
    main, indirect = contentions[0], Indirect(contentions, steps)
    found = [find_holders(indirect, index) for index in range(len(contentions))]
    processes = [c.summary(indirect.losses(index)) for index, c in enumerate(contentions)]
    places = indirect.places.summaries(indirect.by_place(indirect.waits))
    op_costs, followed = ops.op_costs(rank, main)
    losses, figures, stepping_tid = Losses.none(), StepFigures(before=0), None
    if training is not None:
        losses = find_losses(rank, indirect, training, places)
        figures = step_figures(steps, indirect, training, losses, found)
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
