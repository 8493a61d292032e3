"""Reduces one rank to its summary."""

import numpy as np

from gilmon.activities import COLLECTIONS
from gilmon.analysis.rank import collectives, ops
from gilmon.analysis.rank.collectives import Losses
from gilmon.analysis.rank.gpu import gpu_idle
from gilmon.analysis.rank.holders import find_holders, who_blocks_whom
from gilmon.analysis.rank.steps import autograd_threads, find_steps, training_threads
from gilmon.analysis.rank.waiting import Ledger
from gilmon.analysis.summary import RankSummary, Selection, Steps
from gilmon.intervals import Coverage, gaps, group, intersect, run_starts, sum_by, union
from gilmon.model import Ints, Mask, Process, Rank, Spans

# Each step keeps its own worst holders, and the rank's worst holders are kept for every step.
_HOLDERS_PER_STEP = 3
_NOTICEABLE_PAUSE_NS = 1_000_000


def summarize(rank: Rank, selection: Selection) -> RankSummary:
    steps = find_steps(rank)
    training = training_threads(rank, steps) if len(steps) else None
    team = autograd_threads(rank) if training is None else training
    ledgers = [Ledger(rank.processes[0], _victims(rank.processes[0], selection, training), team)]
    for worker in rank.processes[1:]:
        victims = _victims(worker, selection, None)
        ledgers.append(Ledger(worker, victims, np.zeros_like(victims)))
    main = ledgers[0]
    blames = [find_holders(ledger) for ledger in ledgers]
    op_costs, followed = ops.op_costs(rank, main)
    training_waits = (
        main.waits[training[main.waits.thread]] if training is not None else Spans.empty()
    )
    losses = _losses(rank, main, training, training_waits)
    return RankSummary(
        rank=rank.number,
        world_size=rank.world_size,
        processes=[ledger.summary() for ledger in ledgers],
        # The training process's come first, so that its holders' numbers stay valid.
        holders=[holder for blame in blames for holder in blame.holders],
        wait_sites=[
            site
            for ledger in ledgers
            for site in ops.wait_sites(ledger, followed if ledger is main else [])
        ],
        blocking=who_blocks_whom(main),
        flame=[path for blame in blames for path in blame.flame],
        ops=op_costs,
        gpu=gpu_idle(rank, main, blames[0].holder_of_piece),
        steps=_step_table(steps, main, training_waits, losses, blames[0].holder_of_piece),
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


def _losses(rank: Rank, ledger: Ledger, training: Mask | None, waits: Spans) -> Losses:
    """Each moment counts once: as a collection if one ran, else as a wait, else as data."""
    if training is None:
        return Losses.none()
    collections = ledger.process.activities.labelled(*COLLECTIONS)
    waited_out, _, _ = intersect(waits, union(collections))
    gc = union(Spans.join([collections[training[collections.thread]], waited_out]))
    gil = union(intersect(waits, gaps(gc))[0])
    fetching = collectives.data_waits(rank)
    stalled = Spans.join([gc, gil, ledger.own_work])
    data = intersect(union(fetching[training[fetching.thread]]), gaps(stalled))[0]
    return Losses(gil, gc, data, ledger.process.steps)


def _step_table(
    steps: Spans, ledger: Ledger, waits: Spans, losses: Losses, holder_of_piece: Ints
) -> Steps:
    if not len(steps):
        return Steps(before=0)
    # Several of the training threads can wait at once, and the step loses that time only once.
    waiting, blamed = Coverage(union(waits)), holder_of_piece >= 0
    blame = ledger.process.blame[blamed]
    disjoint = Spans.of(
        0, steps.start, np.minimum(steps.end, np.append(steps.start[1:], steps.end[-1]))
    )
    pieces, rows, step = intersect(blame, disjoint)
    holder = holder_of_piece[blamed][rows]
    first, same = group(step, holder)
    caused = sum_by(same, waiting.within(pieces) * blame.density[rows], len(first))
    order = np.lexsort((-caused, step[first]))
    step, holder, caused = step[first][order], holder[first][order], caused[order]
    positions = np.arange(len(step))
    place = positions - np.maximum.accumulate(np.where(run_starts(step), positions, 0))
    worst = np.argsort(-sum_by(holder, caused, 0), kind="stable")[:_HOLDERS_PER_STEP]
    kept = ((place < _HOLDERS_PER_STEP) | np.isin(holder, worst)) & (caused > 0)
    own_work, before = Coverage(ledger.own_work), Spans.of(0, ledger.process.start, steps.start[:1])
    pauses = own_work.between(np.append(ledger.process.start, steps.end[:-1]), steps.end)
    paused = pauses >= _NOTICEABLE_PAUSE_NS
    collections = ledger.process.activities.labelled(*COLLECTIONS)
    collections = collections[np.isin(collections.thread, steps.thread)]
    return Steps(
        number=steps.label.tolist(),
        duration=(steps.duration - own_work.within(steps)).tolist(),
        gil_wait=waiting.within(steps).tolist(),
        data=Coverage(losses.data).within(steps).tolist(),
        gc=Coverage(collections).within(steps).tolist(),
        pauses=dict(zip(steps.label[paused].tolist(), pauses[paused].tolist(), strict=True)),
        before=max(int((before.duration - own_work.within(before))[0]), 0),
        caused=(step[kept].tolist(), holder[kept].tolist(), caused[kept].astype(np.int64).tolist()),
    )
