"""Why event loops froze."""

import numpy as np
from msgspec.structs import asdict

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import LagCause, LagKind, Loop
from gilmon.analysis.timeline import Account, Causes, Costs, Stalls, blame
from gilmon.analysis.views.grouping import group_causes
from gilmon.intervals import Coverage, intersect, sum_by
from gilmon.model import FREEZE_NS, Spans

_CAUSES_KEPT = 10


def find_loops(costs: Costs, steps: Spans, has_start_up: bool) -> list[Loop]:
    timeline = costs.timeline
    threads = costs.threads
    loops = []
    for index, thread in enumerate(threads.all):
        if thread.loop is None or not threads.victims[index]:
            continue
        freezes = timeline.stalls[Account.FREEZE]
        # One of several workers may listen well after the first.
        since = max(thread.loop.start, (has_start_up and thread.loop.listened) or 0)
        freezes = freezes[(freezes.thread == index) & (freezes.end > since)]
        # Training that a callback runs, as in a notebook, is no freeze.
        ends = np.sort(steps.end[steps.thread == index])
        inside = np.searchsorted(ends, freezes.end) - np.searchsorted(ends, freezes.start)
        left_out = Coverage(timeline.left_out[threads.process_of[index]]).within(freezes)
        freezes = freezes[(inside < 2) & (freezes.duration - left_out >= FREEZE_NS)]
        if len(freezes) or threads.serving[index]:
            loops.append(_loop(costs, index, freezes, max(thread.loop.end - since, 1)))
    return loops


def _loop(costs: Costs, index: int, freezes: Stalls, ran_ns: int) -> Loop:
    timeline = costs.timeline
    threads = costs.threads
    ledger = costs.ledger(threads.only(index))
    length = ledger.total(freezes)
    holds, _, freeze = intersect(timeline.causes, freezes)
    lag = blame(ledger.waits, holds)
    rest = np.maximum(length - sum_by(freeze, lag, len(freezes)), 0)
    collecting = np.clip(ledger.collecting.within(freezes), 0, rest)
    # A thread that has been handed a free GIL waits for a core, and the kernel counts that too.
    hand_off = ledger.waited.within(freezes) - (length - rest)
    queued = np.minimum(np.maximum(freezes.lag, hand_off), rest - collecting)

    # In these a freeze stands for a hold, and the weight is the share with the GIL held.
    by_others = Causes.of(holds.thread, weight=1, site=holds.site, held=lag, holds=1, hold=freeze)
    samples = timeline.causes_of[Account.FREEZE]
    samples = samples[np.isin(samples.lane, freezes.lane)]
    row = np.searchsorted(freezes.lane, samples.lane)
    is_gc = timeline.is_gc_site
    callbacks = rest - collecting - queued
    own_ns = samples.weight * np.where(is_gc[samples.site], collecting[row], callbacks[row])
    own = Causes.of(index, weight=samples.held, site=samples.site, held=own_ns, holds=1, hold=row)
    shares: dict[LagKind, Causes] = {
        "callback": own[~is_gc[own.site]],
        "gil": by_others[~is_gc[holds.site]],
        "gc": Causes.join([by_others[is_gc[holds.site]], own[is_gc[own.site]]]),
        "run_queue": Causes.of(index, held=queued, holds=1, hold=np.arange(len(freezes))),
    }
    causes = [
        LagCause(
            **asdict(holder),
            lag_kind=kind,
            keeps_gil=guess.is_most(float(some.held[rows] @ some.weight[rows]), holder.cost_ns),
            # A request that comes at a random moment of a freeze waits for half of it.
            harm=float(some.held[rows] @ length[some.hold[rows]] / 2),
        )
        for kind, some in shares.items()
        for holder, rows in group_causes(timeline, some, some.held)
    ]
    causes = sorted(causes, key=lambda cause: -cause.harm)[:_CAUSES_KEPT]
    lag_ns = {kind: float(some.held.sum()) for kind, some in shares.items()}
    return Loop(
        pid=threads.process(index).facts.pid,
        worker=threads.worker(index),
        thread=threads.all[index].name,
        serves=bool(threads.serving[index]),
        ran_ns=max(ran_ns, int(length.sum())),
        freezes=len(freezes),
        longest_ns=int(length.max(initial=0)),
        frozen_ns=sum(lag_ns.values()),
        lag_ns=lag_ns,
        causes=causes,
        harm=sum(cause.harm for cause in causes),
    )
