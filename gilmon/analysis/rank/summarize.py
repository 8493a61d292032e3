"""Reduces one rank to its summary."""

import numpy as np

from gilmon.activities import COLLECTIONS
from gilmon.analysis.rank import collectives, ops
from gilmon.analysis.rank.collectives import Losses
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.gpu import gpu_idle
from gilmon.analysis.rank.holders import Holders, find_holders, who_blocks_whom
from gilmon.analysis.rank.steps import autograd_threads, find_steps, training_threads
from gilmon.analysis.summary import RankSummary, Selection, StepFigures
from gilmon.intervals import Coverage, gaps, group, intersect, run_starts, sum_by, union
from gilmon.model import FoldedWaits, Mask, Process, Rank, Spans, Steps

# Each step keeps its own worst holders, and the rank's worst holders are kept for every step.
_HOLDERS_PER_STEP = 3
_NOTICEABLE_PAUSE_NS = 1_000_000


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
    main = contentions[0]
    found = [find_holders(contention) for contention in contentions]
    op_costs, followed = ops.op_costs(rank, main)
    losses = Losses.none() if training is None else _losses(rank, main, training)
    return RankSummary(
        rank=rank.number,
        world_size=rank.world_size,
        processes=[contention.summary() for contention in contentions],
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
        steps=StepFigures(before=0)
        if training is None
        else _step_figures(steps, main, training, losses, found[0]),
        torch_syncs=collectives.torch_syncs(rank, steps, losses),
        own_syncs=collectives.own_syncs(rank, steps, losses),
        ending=collectives.ending(rank, steps),
    )


def _victims(process: Process, selection: Selection, training: Mask | None) -> Mask:
    if process.facts.is_worker and not selection.workers:
        return np.zeros(len(process.threads), bool)
    if selection.victim is not None:
        return np.array([selection.victim in thread.name for thread in process.threads], bool)
    return training if training is not None else np.ones(len(process.threads), bool)


def _losses(rank: Rank, contention: Contention, training: Mask) -> Losses:
    """Each moment counts once: as a collection if one ran, else as a wait, else as data."""
    waits, folded = _waits_of(training, contention)
    collections = contention.process.activities.of_kind(*COLLECTIONS)
    waited_out, _, _ = intersect(waits, union(collections))
    gc = union(Spans.join([collections[training[collections.thread]], waited_out]))
    gil = union(intersect(waits, gaps(gc))[0])
    fetches = collectives.data_waits(rank)
    fetching = union(fetches[training[fetches.thread]])
    data = intersect(fetching, gaps(Spans.join([gc, gil, contention.own_work])))[0]
    # The training threads' folded waits begin afresh at each end of a fetch.
    while_fetching, rows, _ = intersect(folded, fetching)
    blame = contention.folded_blame
    is_gc = np.array([site.cause == "gc" for site in contention.process.sites])
    by_gc = blame[training[blame.thread] & is_gc[blame.site]]
    gc_density = by_gc.caused / np.maximum(by_gc.duration, 1)
    return Losses(
        Coverage.weighted((gil, 1), (folded, folded.density), (by_gc, -gc_density)),
        Coverage.weighted((gc, 1), (by_gc, gc_density)),
        Coverage.weighted((data, 1), (while_fetching, -folded.density[rows])),
        contention.process.steps,
    )


def _waits_of(training: Mask, contention: Contention) -> tuple[Spans, FoldedWaits]:
    """Several of the training threads can wait at once, and a step loses that time only once."""
    waits, folded = contention.waits, contention.folded_waits
    return union(waits[training[waits.thread]]), folded[training[folded.thread]]


def _step_figures(
    steps: Steps, contention: Contention, training: Mask, losses: Losses, holders: Holders
) -> StepFigures:
    process, (waits, folded) = contention.process, _waits_of(training, contention)
    own_work, before = Coverage(contention.own_work), Spans.of(0, process.start, steps.start[:1])
    duration = steps.duration - own_work.within(steps)
    waited = Coverage.weighted((waits, 1), (folded, folded.density)).within(steps)
    pauses = own_work.between(np.append(process.start, steps.end[:-1]), steps.end)
    paused = pauses >= _NOTICEABLE_PAUSE_NS
    collections = process.activities.of_kind(*COLLECTIONS)
    collections = collections[np.isin(collections.thread, steps.thread)]
    return StepFigures(
        number=steps.number.tolist(),
        duration=duration.tolist(),
        gil_wait=np.minimum(waited, duration).tolist(),
        data=np.maximum(losses.data.within(steps), 0).tolist(),
        gc=Coverage(collections).within(steps).tolist(),
        pauses=dict(zip(steps.number[paused].tolist(), pauses[paused].tolist(), strict=True)),
        before=max(int((before.duration - own_work.within(before))[0]), 0),
        caused=_caused_in_steps(steps, contention, training, holders),
    )


def _caused_in_steps(
    steps: Steps, contention: Contention, training: Mask, holders: Holders
) -> tuple[list[int], list[int], list[int]]:
    disjoint = Spans.of(
        0, steps.start, np.minimum(steps.end, np.append(steps.start[1:], steps.end[-1]))
    )
    blamed = holders.of_piece >= 0
    blame = contention.process.blame[blamed]
    pieces, rows, step = intersect(blame, disjoint)
    holder = holders.of_piece[blamed][rows]
    caused = Coverage(_waits_of(training, contention)[0]).within(pieces) * blame.density[rows]

    blamed = (holders.of_folded >= 0) & training[contention.folded_blame.thread]
    folded = contention.folded_blame[blamed]
    parts, rows, folded_step = intersect(folded, disjoint)
    step, holder = np.append(step, folded_step), np.append(holder, holders.of_folded[blamed][rows])
    caused = np.append(
        caused, parts.caused * (parts.duration / np.maximum(folded.duration[rows], 1))
    )

    first, same = group(step, holder)
    caused = sum_by(same, caused, len(first))
    order = np.lexsort((-caused, step[first]))
    step, holder, caused = step[first][order], holder[first][order], caused[order]
    positions = np.arange(len(step))
    place = positions - np.maximum.accumulate(np.where(run_starts(step), positions, 0))
    worst = np.argsort(-sum_by(holder, caused, 0), kind="stable")[:_HOLDERS_PER_STEP]
    kept = ((place < _HOLDERS_PER_STEP) | np.isin(holder, worst)) & (caused > 0)
    return step[kept].tolist(), holder[kept].tolist(), caused[kept].astype(np.int64).tolist()
