"""The victim's side: where it waited, and which of torch's ops and regions paid for it."""

from typing import Any

import numpy as np

from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.steps import on_threads
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import OpCost, WaitSite
from gilmon.intervals import Coverage, Numbering, containing, group, run_starts, sum_by
from gilmon.model import Calls, Ints, Rank, Spans, Waits

_KEPT = 40
# torch's events and ours are on one clock to within this.
_CLOCK_SLACK_NS = 5_000
_BACKWARD = "backward"


def _outermost(ops: Calls) -> Calls:
    # Breaking ties is slow, so it is left until the ops inside an earlier one are gone.
    order = np.argsort(ops.start, kind="stable")
    start, reach = ops.start[order], np.append(0, np.maximum.accumulate(ops.end[order]))
    ops = ops[order[start >= reach[np.searchsorted(start, start)]]]
    ops = ops[np.lexsort((ops.name, -ops.end, ops.start))]
    return ops[run_starts(ops.start)]


def op_costs(rank: Rank, contention: Contention) -> tuple[list[OpCost], list[str]]:
    """The costliest ops and regions, and for each of the victims' waits the op that it followed.

    torch releases the GIL around an op, so the wait to get it back lies just after the op's
    slice. A timer around the call sees both.
    """
    torch, holds, waits = rank.torch, contention.process.holds, contention.victim_waits
    names = [*torch.names, _BACKWARD, ""]
    backward = len(torch.names)
    all_ops = on_threads(rank, torch.ops)
    regions = on_threads(rank, torch.regions[~torch.named(torch.regions, "ProfilerStep#")])
    followed = np.full(len(waits), -1)
    op_totals, region_totals = _Totals(names), _Totals(names)
    for thread in np.flatnonzero(contention.victims).tolist():
        ops, own_regions = all_ops[all_ops.thread == thread], regions[regions.thread == thread]
        if not len(ops) and not len(own_regions):
            continue
        ops, rows = _outermost(ops), np.flatnonzero(waits.thread == thread)
        name = np.where(torch.named(ops, "autograd::engine::"), backward, ops.name)
        within = containing(ops, waits.start[rows] + _CLOCK_SLACK_NS)
        op = np.where(within < 0, _op_before(ops, waits[rows], holds[holds.thread == thread]), -1)
        followed[rows] = np.append(name, -1)[np.maximum(op, within)]
        folded = contention.folded_waits[contention.folded_waits.thread == thread]
        waiting = Coverage.weighted((waits[rows], 1), (folded, folded.density))
        inside = waiting.within(ops)
        after = sum_by(op[op >= 0], waits.duration[rows][op >= 0], len(ops))
        # The nodes of one backward pass are one call.
        calls = (name != backward) | run_starts(name)
        op_totals.add(name, calls, ops.duration - inside, inside + after)
        inside = waiting.within(own_regions)
        region_totals.add(
            own_regions.name, np.ones(len(inside)), own_regions.duration - inside, inside
        )
    costs = op_totals.costliest(False) + region_totals.costliest(True)
    return costs, [names[name] for name in followed.tolist()]


def _op_before(ops: Spans, waits: Spans, holds: Spans) -> Ints:
    """The op that ended after the thread last held the GIL and before each wait, or -1."""
    op = np.searchsorted(ops.end, waits.start + _CLOCK_SLACK_NS, "right") - 1
    released = np.append(holds.end, 0)[np.searchsorted(holds.end, waits.start, "right") - 1]
    return np.where(np.append(ops.end, 0)[op] > released, op, -1)


class _Totals:
    def __init__(self, names: list[str]) -> None:
        self._names, self._sums = names, np.zeros((3, len(names)))

    def add(self, name: Ints, *calls_work_and_wait: Any) -> None:
        self._sums += [sum_by(name, column, len(self._names)) for column in calls_work_and_wait]

    def costliest(self, are_regions: bool) -> list[OpCost]:
        calls, work, wait = self._sums.astype(np.int64)
        return [
            OpCost(self._names[i], are_regions, int(calls[i]), int(work[i]), int(wait[i]))
            for i in np.lexsort((-work, -wait))[:_KEPT].tolist()
            if calls[i]
        ]


def wait_sites(contention: Contention, followed: list[str]) -> list[WaitSite]:
    """Which op a folded wait followed is not known."""
    process, whole = contention.process, contention.victim_waits
    folded = contention.folded_waits[contention.victims[contention.folded_waits.thread]]
    waits = Waits.join([whole, folded])
    op_names = Numbering("")
    op = np.zeros(len(waits), np.int64)
    op[: len(followed)] = op_names.of(followed)
    names = op_names.in_order()
    first, same = group(waits.thread, waits.site, op)
    is_first_piece = np.diff(whole.wait, prepend=-1) != 0
    counts = sum_by(same, np.append(is_first_piece, folded.count), len(first))
    totals = sum_by(same, np.append(whole.duration, folded.waited), len(first))
    worker = process.facts.name if process.facts.is_worker else ""
    sites: dict[object, WaitSite] = {}
    for index in np.argsort(-totals, kind="stable").tolist():
        row = first[index]
        thread, site = process.threads[waits.thread[row]].name, process.sites[waits.site[row]]
        blank = WaitSite(worker, thread, site.stack, names[op[row]], 0, 0)
        entry = sites.setdefault((thread_role(thread), site.frame, blank.after_op), blank)
        if entry.thread != thread:
            entry.thread = common_name((entry.thread, thread))
        entry.waits += int(counts[index])
        entry.waited_ns += int(totals[index])
        entry.spinning_ns += int(totals[index]) * (site.pause == "spinning")
    return sorted(sites.values(), key=lambda site: -site.waited_ns)[:_KEPT]
