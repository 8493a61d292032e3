"""Where each step's time went, and the stepping thread's as a whole."""

import numpy as np

from gilmon.activities import COLLECTIONS, Blocked
from gilmon.analysis.rank import collectives
from gilmon.analysis.rank.collectives import Losses
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.holders import Holders
from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.rank.paths import Legs
from gilmon.analysis.rank.places import awaits_data
from gilmon.analysis.rank.stop_requests import waits_for_laggards
from gilmon.analysis.summary import (
    LONG_COLLECTION_NS,
    BlockedPlace,
    ProcessSummary,
    StepFigures,
    TimeSpent,
)
from gilmon.intervals import Coverage, gaps, group, intersect, run_starts, sum_by, union
from gilmon.model import Floats, FoldedWaits, Ints, Mask, Rank, Spans, Steps

# Each step keeps its own worst holders, and the rank's worst holders are kept for every step.
_HOLDERS_PER_STEP = 3
_NOTICEABLE_PAUSE_NS = 1_000_000
# The places at which a step was blocked for less of its time explain nothing.
_NOTICEABLE_SHARE = 0.1


def _waits_of(training: Mask, contention: Contention) -> tuple[Spans, FoldedWaits]:
    """Several of the training threads can wait at once, and a step loses that time only once."""
    waits, folded = contention.waits, contention.folded_waits
    return union(waits[training[waits.thread]]), folded[training[folded.thread]]


def _held_up(contention: Contention, training: Mask) -> tuple[Spans, Floats]:
    """What to take off their own collections: the time in which those waited for a laggard."""
    waits, is_collection = waits_for_laggards(contention)
    waits = waits[is_collection & training[waits.thread]]
    return waits, -waits.density


def _among(training: Mask, threads: Ints) -> Mask:
    """For threads that are numbered through all of the rank's processes."""
    among: Mask = np.append(training, False)[np.minimum(threads, len(training))]
    return among


def _indirect_waits_of(training: Mask, indirect: Indirect) -> Legs:
    return indirect.waits[_among(training, indirect.victim_of(indirect.waits))]


def find_losses(
    rank: Rank, indirect: Indirect, training: Mask, places: list[BlockedPlace]
) -> Losses:
    """Each moment counts once: as a collection if one ran, else as a wait, else as data."""
    contention = indirect.wakes.contentions[0]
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

    # No mark times a loader that is not torch's, so it counts for as long as it blocks the trainer.
    is_loader = np.array([_is_other_loader(place) for place in places], bool)
    blocks, through = indirect.places.blocks, _indirect_waits_of(training, indirect)
    blocks = blocks[is_loader[blocks.place] & _among(training, blocks.thread)]
    in_loader = is_loader[indirect.place_of(through)]
    for_data = Legs.join([through[in_loader], intersect(through[~in_loader], fetching)[0]])
    return Losses(
        Coverage.weighted(
            (gil, 1), (folded, folded.density), (by_gc, -gc_density), (through, through.weight)
        ),
        Coverage.weighted((gc, 1), (by_gc, gc_density), _held_up(contention, training)),
        Coverage.weighted(
            (data, 1),
            (while_fetching, -folded.density[rows]),
            (blocks, blocks.share),
            (for_data, -for_data.weight),
        ),
        contention.process.steps,
    )


def _is_other_loader(place: BlockedPlace) -> bool:
    is_torchs = any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in place.stack)
    return awaits_data(place.stack) and not is_torchs


def step_figures(
    steps: Steps, indirect: Indirect, training: Mask, losses: Losses, holders: list[Holders]
) -> StepFigures:
    contention = indirect.wakes.contentions[0]
    process, (waits, folded) = contention.process, _waits_of(training, contention)
    own_work = Coverage(contention.own_work)
    duration = steps.duration - own_work.within(steps)
    waited = np.minimum(
        Coverage.weighted((waits, 1), (folded, folded.density)).within(steps), duration
    )
    through = _indirect_waits_of(training, indirect)
    lost = np.clip(Coverage.weighted((through, through.weight)).within(steps), 0, duration - waited)
    cpu, queued = _scheduler_times(steps, contention)
    running = np.minimum(cpu, duration - waited - lost)
    pauses = own_work.between(np.append(process.start, steps.end[:-1]), steps.end)
    paused = pauses >= _NOTICEABLE_PAUSE_NS
    collections = process.activities.of_kind(*COLLECTIONS)
    collections = collections[np.isin(collections.thread, steps.thread)]
    of_old = collections[(collections.kind > 0) & (collections.duration >= LONG_COLLECTION_NS)]
    disjoint = Spans.of(
        0, steps.start, np.minimum(steps.end, np.append(steps.start[1:], steps.end[-1]))
    )
    return StepFigures(
        number=steps.number.tolist(),
        duration=duration.tolist(),
        gil_wait=waited.tolist(),
        indirect=lost.tolist(),
        running=running.tolist(),
        run_queue=_fitted(queued, duration - waited - lost - running, waited + lost).tolist(),
        data=np.maximum(losses.data.within(steps), 0).tolist(),
        gc=Coverage.weighted((collections, 1), _held_up(contention, training))
        .within(steps)
        .clip(0)
        .tolist(),
        pauses=dict(zip(steps.number[paused].tolist(), pauses[paused].tolist(), strict=True)),
        walks_the_heap=bool(2 * of_old.duration.sum() > collections.duration.sum()),
        finalizer=process.threads[steps.thread[-1]].finalizer,
        collects_at=process.threads[steps.thread[-1]].collects_at,
        caused=_caused_in_steps(disjoint, indirect, training, holders),
        blocked_at=_blocked_in_steps(disjoint, indirect, training),
    )


def _fitted(spent: Ints, room: Ints, waited: Ints) -> Ints:
    """The kernel's times are read less often than steps end, so a short step gets some of a long
    one's. What does not fit goes to the steps that have room, unless it may lie in their waits."""
    fitted = np.minimum(spent, room)
    rest, spare = max(int((spent - fitted).sum() - waited.sum()), 0), room - fitted
    moved: Ints = (spare * min(rest / max(spare.sum(), 1), 1)).astype(np.int64)
    return fitted + moved


def _scheduler_times(steps: Steps, contention: Contention) -> tuple[Ints, Ints]:
    """On the CPU and on the run queue. Only steps that gilmon marked have their own figures."""
    marked, threads = contention.process.steps, contention.process.threads
    if marked.cpu.any():
        spent = (c / np.maximum(marked.duration, 1) for c in (marked.cpu, marked.run_queue))
        cpu, queued = (Coverage.weighted((marked, share)).within(steps) for share in spent)
    else:
        shares = np.array([(t.cpu_ns, t.run_queue_ns) for t in threads], np.float64)
        shares /= np.array([[max(thread.end - thread.start, 1)] for thread in threads])
        cpu, queued = (np.minimum(shares, 1)[steps.thread].T * steps.duration).astype(np.int64)
    return np.maximum(cpu, 0), np.maximum(queued, 0)


def _blocked_in_steps(steps: Spans, indirect: Indirect, training: Mask) -> dict[int, int]:
    blocks = indirect.places.blocks
    pieces, _, step = intersect(blocks[_among(training, blocks.thread)], steps)
    waits, _, waits_step = intersect(_indirect_waits_of(training, indirect), steps)
    step, place, blocked, position = _ranked(
        np.append(step, waits_step),
        np.append(pieces.place, indirect.place_of(waits)),
        np.append(pieces.duration * pieces.share, -waits.lost),
    )
    kept = (position == 0) & (blocked >= _NOTICEABLE_SHARE * steps.duration[step])
    return dict(zip(step[kept].tolist(), place[kept].tolist(), strict=True))


def _ranked(step: Ints, key: Ints, values: Floats) -> tuple[Ints, Ints, Floats, Ints]:
    """The totals by step and key, largest first in each step, and their positions there."""
    first, same = group(step, key)
    totals = sum_by(same, values, len(first))
    order = np.lexsort((-totals, step[first]))
    step, rows = step[first][order], np.arange(len(first))
    position = rows - np.maximum.accumulate(np.where(run_starts(step), rows, 0))
    return step, key[first][order], totals[order], position


def _caused_in_steps(
    steps: Spans, indirect: Indirect, training: Mask, holders: list[Holders]
) -> tuple[list[int], list[int], list[int]]:
    rows_of: list[tuple[Ints, Ints, Floats]] = []
    first_holder = 0
    for index, (own, charges) in enumerate(zip(holders, indirect.charges, strict=True)):
        contention = indirect.wakes.contentions[index]
        trains = training if index == 0 else np.zeros_like(contention.victims)
        blamed = own.of_piece >= 0
        pieces, rows, step = intersect(contention.process.blame[blamed], steps)
        waiting = Coverage(_waits_of(trains, contention)[0]).within(pieces)
        caused = (waiting + charges.waiting.within(pieces)) * contention.process.blame.density[
            blamed
        ][rows]
        rows_of.append((step, own.of_piece[blamed][rows] + first_holder, caused))

        folded, blamed = contention.folded_blame, own.of_folded >= 0
        totals = folded.caused * trains[folded.thread] + charges.caused[len(own.of_piece) :]
        parts, rows, step = intersect(folded[blamed], steps)
        caused = (totals / np.maximum(folded.duration, 1))[blamed][rows] * parts.duration
        rows_of.append((step, own.of_folded[blamed][rows] + first_holder, caused))
        first_holder += len(own.holders)

    step, holder, caused, position = _ranked(*map(np.concatenate, zip(*rows_of, strict=True)))
    worst = np.argsort(-sum_by(holder, caused, 0), kind="stable")[:_HOLDERS_PER_STEP]
    kept = ((position < _HOLDERS_PER_STEP) | np.isin(holder, worst)) & (caused > 0)
    return step[kept].tolist(), holder[kept].tolist(), caused[kept].astype(np.int64).tolist()


def time_spent(main: ProcessSummary, stepping_tid: int | None, indirect: Indirect) -> TimeSpent:
    """Of the stepping thread. Without one, of the main thread or else the worst victim."""
    victims = [thread for thread in main.threads if thread.is_victim]
    if not victims:
        return TimeSpent()
    thread = max(victims, key=lambda t: (t.tid == stepping_tid, t.tid == main.facts.pid, t.lost_ns))
    # Those that train together have one row, which is the last.
    waits = main.victims[-1] if thread.tid == stepping_tid else thread
    blocks, tids = indirect.places.blocks, np.array([t.tid for t in indirect.wakes.threads])
    blocks = blocks[(tids[blocks.thread] == thread.tid) & (blocks.kind <= Blocked.WORKER)]
    gil = min(waits.waited_ns, thread.life_ns)
    through = min(waits.indirect_ns, thread.life_ns - gil)
    # The kernel's figures overlap the others: a thread that has been woken is on the run queue,
    # and still blocked or waiting.
    rest = thread.life_ns - gil - max(through, int((blocks.duration * blocks.share).sum()))
    running = min(thread.cpu_ns or thread.held_ns, max(rest, 0))
    queued = min(thread.run_queue_ns, max(rest - running, 0))
    return TimeSpent(
        running, gil, through, queued, thread.life_ns - gil - through - running - queued
    )
