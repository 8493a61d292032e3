"""How much of the GPU's idle time coincides with a stall of those that give it work."""

import numpy as np

from gilmon.analysis.summary import GpuIdle
from gilmon.analysis.timeline import Costs, blame
from gilmon.analysis.timeline.device import gaps_between, kernels_by_device
from gilmon.intervals import sum_by
from gilmon.model import NOBODY, Ints


def gpu_idle(costs: Costs, holder_of: Ints, by_trainer: bool) -> GpuIdle | None:
    """Where there are steps, the trainer either launches next or waits for the thread that does."""
    timeline = costs.timeline
    threads = costs.threads
    if not (devices := kernels_by_device(timeline.rank)):
        return None
    span_ns = idle_ns = 0
    stalled_ns = 0.0
    caused = np.zeros(len(timeline.causes))
    for work in devices:
        idle = gaps_between(timeline.rank, work)
        idle_ns += int(idle.duration @ idle.is_known)
        span_ns += int(work.end.max() - work.start[0] - idle.duration @ (1 - idle.is_known))
        starved = idle.until_launch()
        for thread in [NOBODY] if by_trainer else np.unique(starved.thread).tolist():
            ledger = costs.ledger(threads.training if by_trainer else threads.only(thread))
            own = starved if by_trainer else starved[starved.thread == thread]
            waits, indirect = ledger.waits.during(own), ledger.indirect_waits.during(own)
            stalled_ns += waits.ns.sum() + indirect.ns.sum()
            caused += blame(waits, timeline.causes) + indirect.blame(timeline.causes)
    by_holder = sum_by(holder_of + 1, caused, 0)[1:]
    ranked = [(int(h), float(by_holder[h])) for h in np.argsort(-by_holder) if by_holder[h] > 0]
    return GpuIdle(span_ns, idle_ns, round(stalled_ns), ranked)
