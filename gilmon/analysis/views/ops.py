"""The victim's side: where it waited, and which of torch's ops and regions paid for it."""

from collections import Counter

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import OpCost, WaitSite
from gilmon.analysis.timeline import Stalls, Timeline, kinds
from gilmon.analysis.timeline.steps import on_threads
from gilmon.intervals import Numbering, containing, group, heaviest, rows_by, run_starts, sum_by
from gilmon.model import Calls, Floats, Ints, Spans

_KEPT = 40


def ops_and_wait_sites(timeline: Timeline) -> tuple[list[OpCost], list[WaitSite]]:
    """torch releases the GIL around an op, so the wait to get it back lies just after the op's
    slice. A timer around the call sees both."""
    rank = timeline.rank
    torch = timeline.rank.torch
    waits = timeline.waits[timeline.threads.victims[timeline.waits.thread]]
    names = [*torch.names, "backward", ""]
    backward = len(torch.names)
    all_ops = on_threads(rank, torch.ops)
    all_regions = on_threads(rank, torch.regions[~torch.named(torch.regions, "ProfilerStep#")])
    followed = np.full(len(waits), len(names) - 1)
    # For ops and for regions, these are the calls, the work and the wait of each name.
    totals = np.zeros((2, 3, len(names)))
    callers = np.flatnonzero(np.bincount(np.append(all_ops.thread, all_regions.thread)))
    for thread in callers[timeline.threads.victims[callers]].tolist():
        ops = _outermost(all_ops[all_ops.thread == thread])
        regions = all_regions[all_regions.thread == thread]
        name = np.where(torch.named(ops, "autograd::engine::"), backward, ops.name)
        waiting = waits[waits.thread == thread].coverage()
        # A row of weight 1 is a single wait, so it begins where the wait did.
        rows = np.flatnonzero(
            (waits.thread == thread) & (waits.kind == kinds.GIL) & (waits.weight == 1)
        )
        within = containing(ops, waits.start[rows] + guess.CLOCK_SLACK_NS)
        holds = timeline.holds[timeline.holds.thread == thread]
        op = np.where(within < 0, _op_before(ops, waits.start[rows], holds), -1)
        followed[rows] = np.append(name, len(names) - 1)[np.maximum(op, within)]
        inside = waiting.within(ops)
        after = sum_by(op + 1, waits.duration[rows], len(ops) + 1)[1:]
        # The nodes of one backward pass are one call.
        columns = (name != backward) | run_starts(name), ops.duration - inside, inside + after
        totals[0] += [sum_by(name, column, len(names)) for column in columns]
        inside = waiting.within(regions)
        own = np.ones(len(regions)), regions.duration - inside, inside
        totals[1] += [sum_by(regions.name, column, len(names)) for column in own]
    costs = _costliest(names, totals[0], False) + _costliest(names, totals[1], True)
    return costs, _wait_sites(timeline, waits, followed, names)


def _outermost(ops: Calls) -> Calls:
    # Breaking ties is slow, so it is left until the ops inside an earlier one are gone.
    order = np.argsort(ops.start, kind="stable")
    start = ops.start[order]
    reach = np.append(0, np.maximum.accumulate(ops.end[order]))
    ops = ops[order[start >= reach[np.searchsorted(start, start)]]]
    ops = ops[np.lexsort((ops.name, -ops.end, ops.start))]
    return ops[run_starts(ops.start)]


def _op_before(ops: Spans, times: Ints, holds: Spans) -> Ints:
    """Finds the op that ended after the thread last held the GIL and before each time, or -1."""
    op = np.searchsorted(ops.end, times + guess.CLOCK_SLACK_NS, "right") - 1
    released = np.append(holds.end, 0)[np.searchsorted(holds.end, times, "right") - 1]
    return np.where(np.append(ops.end, 0)[op] > released, op, -1)


def _costliest(names: list[str], totals: Floats, are_regions: bool) -> list[OpCost]:
    calls, work, wait = totals.astype(np.int64)
    return [
        OpCost(names[i], are_regions, int(calls[i]), int(work[i]), int(wait[i]))
        for i in np.lexsort((-work, -wait))[:_KEPT].tolist()
        if calls[i]
    ]


def _wait_sites(timeline: Timeline, waits: Stalls, op: Ints, names: list[str]) -> list[WaitSite]:
    threads = timeline.threads
    frame = Numbering[object]().of(site.frame for site in timeline.sites)
    process = threads.process_of[waits.thread]
    _, same = group(process, threads.role[waits.thread], frame[waits.site], op)
    members = rows_by(same)
    kept: Counter[int] = Counter()
    sites = []
    for index in np.argsort(-sum_by(same, waits.ns, 0), kind="stable").tolist():
        row = members[index][0]
        kept[process[row]] += 1
        if kept[process[row]] <= _KEPT:
            own = waits[members[index]]
            sites.append(
                WaitSite(
                    worker=threads.worker(own.thread[0]),
                    thread=threads.common_name(own.thread),
                    stack=timeline.sites[heaviest(own.site, own.ns)].stack,
                    after_op=names[op[row]],
                    waits=int(own.count.sum()),
                    waited_ns=round(own.ns.sum()),
                    spinning_ns=round(own.ns @ (own.kind == kinds.SPIN)),
                )
            )
    return sites
