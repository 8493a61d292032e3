"""Where each step's time went, and who held it up."""

from collections import Counter

import numpy as np

from gilmon.activities import TRIALS
from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import FIXES_BY_STEP, NO_FIX, Exposure, Holder, StepFigures
from gilmon.analysis.timeline import Account, Costs, Ledger, Weighted, blame
from gilmon.intervals import (
    Coverage,
    containing,
    group,
    integers,
    intersect,
    rounded,
    rows_by,
    run_starts,
    sum_by,
)
from gilmon.model import Floats, Ints, Mask, Process, Spans, Steps
from gilmon.sites import Frame

_NOTICEABLE_OWN_WORK_NS = 1_000_000
# A place at which a step was blocked for less of its time explains nothing.
_NOTICEABLE_SHARE = 0.1


def step_figures(costs: Costs, steps: Steps, holders: list[Holder], holder_of: Ints) -> StepFigures:
    if not len(steps):
        return StepFigures()
    timeline = costs.timeline
    process = costs.timeline.rank.processes[0]
    training = timeline.threads.training
    ledger = costs.ledger(training)
    spent = ledger.divide(steps, *_scheduler_times(steps, process))
    running, waited, indirect, queued, _, on_device = spent
    since = np.append(process.start, steps.end[:-1])
    trials = Coverage(process.activities.of_kind(*TRIALS))
    own_work = ledger.left_out.between(since, steps.end) - trials.between(since, steps.end)
    ops = np.bincount(containing(steps, timeline.rank.torch.ops.start) + 1, None, len(steps) + 1)[
        1:
    ]

    causes = timeline.causes
    delay = np.minimum(
        ledger.delays.coverage().within(steps), ledger.total(steps) - waited - indirect
    )
    cost = blame(ledger.waits, causes) + blame(ledger.delays, causes) + costs.indirect
    fixes = integers([*(min(h.fix_number, FIXES_BY_STEP) for h in holders), FIXES_BY_STEP])
    caused = _caused(costs, ledger, cost, fixes[holder_of], steps)
    top_step, top, _ = _totals(_spread(causes, cost), holder_of[cost > 0], steps)
    drained = np.unique(containing(steps, ledger.drained_at))

    blocks = costs.paths.blocks[training[costs.paths.blocks.thread]]
    through = ledger.indirect_waits
    innocent = Weighted.join([blocks, through.negated()])
    row, place, blocked = _totals(innocent, np.append(blocks.place, through.place), steps)
    return StepFigures(
        number=steps.number.tolist(),
        duration=ledger.total(steps).tolist(),
        gil_wait=waited.tolist(),
        indirect=indirect.tolist(),
        delay=delay.tolist(),
        profiling=_profiling(ops, ledger.total(steps) - waited - indirect - delay).tolist(),
        running=running.tolist(),
        run_queue=queued.tolist(),
        data=ledger.fetching.within(steps).clip(0).tolist(),
        gc=ledger.collecting.within(steps).clip(0).tolist(),
        device=on_device.tolist(),
        caused=caused,
        drained=int(np.count_nonzero(drained >= 0)),
        kernels_ns=timeline.device.work_ns,
        top_holder=_firsts(top_step, top, (top >= 0) & (waited + indirect + delay > 0)[top_step]),
        blocked_at=_firsts(row, place, blocked >= _NOTICEABLE_SHARE * steps.duration[row]),
        ran_at=_ran_at(costs, steps),
        own_work=_firsts(steps.number, own_work, own_work >= _NOTICEABLE_OWN_WORK_NS),
        profiled=int(np.count_nonzero(ops)),
        finalizer=process.threads[steps.thread[-1]].finalizer,
        collects_at=process.threads[steps.thread[-1]].collects_at,
    )


def _ran_at(costs: Costs, steps: Spans) -> dict[int, tuple[Frame, ...]]:
    sites = costs.timeline.sites
    seen = costs.timeline.stalls[Account.WORK]
    rows, site, ns = _totals(seen, seen.site, steps)
    is_noticeable = sum_by(rows, ns, len(steps)) >= _NOTICEABLE_SHARE * steps.duration
    found = {}
    for own in rows_by(rows):
        if len(own) and is_noticeable[row := int(rows[own[0]])]:
            found[row] = _shared_calls([(sites[site[i]].stack, int(ns[i])) for i in own])
    return found


def _shared_calls(seen: list[tuple[tuple[Frame, ...], int]]) -> tuple[Frame, ...]:
    """Returns the deepest stack under which most of the time was spent, or else the first."""
    under: Counter[tuple[Frame, ...]] = Counter()
    for stack, ns in seen:
        under.update({stack[depth:]: ns for depth in range(len(stack))})
    total_ns = sum(ns for _, ns in seen)
    shared = (stack for stack, ns in under.items() if guess.is_most(ns, total_ns))
    return max(shared, key=len, default=seen[0][0])


def _spread(causes: Spans, cost: Floats) -> Weighted:
    return Weighted.of(0, causes.start, causes.end, cost / np.maximum(causes.duration, 1))[cost > 0]


def _caused(
    costs: Costs, ledger: Ledger, cost: Floats, fix: Ints, steps: Spans
) -> tuple[list[int], list[int], list[int], list[int]]:
    """`cost` and `fix` are those of each cause."""
    timeline = costs.timeline
    parts = {Exposure.BARE: cost}
    if is_on_device := timeline.device.is_used[steps.thread[-1]]:
        hidden, bare = costs.on_the_device(ledger.waits, ledger.delays)
        unknown = cost - hidden - bare
        parts = {Exposure.BARE: bare, Exposure.HIDDEN: hidden, Exposure.UNKNOWN: unknown}
    causeless = ledger.waits[ledger.waits.kept == 0]
    spans = Weighted.join([*(_spread(timeline.causes, ns) for ns in parts.values()), causeless])
    keys = [fix[ns > 0] * len(Exposure) + exposure for exposure, ns in parts.items()]
    keys.append(np.full(len(causeless), NO_FIX * len(Exposure) + Exposure.UNKNOWN * is_on_device))
    step, key, caused = _totals(spans, np.concatenate(keys), steps)
    fix, exposure = np.divmod(key, len(Exposure))
    return step.tolist(), fix.tolist(), exposure.tolist(), caused.tolist()


def _profiling(ops: Ints, work_ns: Ints) -> Ints:
    """Returns what torch.profiler added to each step, from the steps that ran without it."""
    per_op: float = guess.PROFILED_OP_NS
    if ops.any() and np.count_nonzero(ops == 0) >= guess.FEWEST_PLAIN_STEPS:
        added = np.median(work_ns[ops > 0]) - np.median(work_ns[ops == 0])
        per_op = added / np.median(ops[ops > 0])
    return rounded(np.clip(ops * per_op, 0, guess.MOST_PROFILING_SHARE * work_ns.clip(0)))


def _firsts(keys: Ints, values: Ints, wanted: Mask) -> dict[int, int]:
    """Maps each key to the value in its first row, if that row is wanted."""
    rows = run_starts(keys) & wanted
    return dict(zip(keys[rows].tolist(), values[rows].tolist(), strict=True))


def _totals(spans: Weighted, keys: Ints, steps: Spans) -> tuple[Ints, Ints, Ints]:
    """Returns rows of a step, a key and its time in that step, the longest first in each step."""
    ends = np.minimum(steps.end, np.append(steps.start[1:], steps.end[-1]))
    pieces, rows, step = intersect(spans, Spans.of(0, steps.start, ends))
    first, same = group(step, keys[rows])
    totals = sum_by(same, pieces.ns, 0)
    order = np.lexsort((-totals, step[first]))
    return step[first][order], keys[rows][first][order], np.rint(totals[order]).astype(np.int64)


def _scheduler_times(steps: Steps, process: Process) -> tuple[Ints, Ints]:
    """Returns the time on a CPU and on the run queue. Only the steps that gilmon marked have
    figures of their own, and the others get their thread's average."""
    marked = process.steps
    if marked.cpu.any():
        shares = (ns / np.maximum(marked.duration, 1) for ns in (marked.cpu, marked.run_queue))
        cpu, queued = (Coverage(marked, share).within(steps) for share in shares)
        return cpu, queued
    spent = np.array([(t.cpu_ns, t.run_queue_ns) for t in process.threads], np.float64)
    spent /= [[max(thread.end - thread.start, 1)] for thread in process.threads]
    cpu, queued = (spent.clip(0, 1)[steps.thread].T * steps.duration).astype(np.int64)
    return cpu, queued
