"""How much of the GPU's idle time coincides with a wait of the thread that launches its work."""

import numpy as np

from gilmon.analysis.summary import GpuIdle
from gilmon.analysis.timeline import Stalls, Timeline, blame
from gilmon.analysis.timeline.steps import launch_of, on_threads, unseen_by_torch
from gilmon.intervals import Coverage, Numbering, gaps, sum_by
from gilmon.model import NOBODY, Ints, Spans


def gpu_idle(timeline: Timeline, holder_of: Ints) -> GpuIdle | None:
    rank = timeline.rank
    main = timeline.rank.processes[0]
    kernels = rank.torch.kernels
    if not len(kernels := kernels[(kernels.end > main.start) & (kernels.start < main.end)]):
        return None
    launches = on_threads(rank, rank.torch.launches)
    device = Numbering[object]().of(pid for pid, _ in rank.torch.lanes)[kernels.thread]
    unseen = Coverage(unseen_by_torch(rank))
    span_ns = idle_ns = 0
    stalled = []
    for index in np.unique(device):
        work = kernels[device == index].by_start()
        idle = gaps(work)[1:-1]
        following = np.searchsorted(work.start, idle.end)
        # The GPU may have been busy all through a gap with kernels launched while nobody looked.
        # It can run behind, so that goes back to the launch of the kernel before the gap.
        since = np.minimum(launch_of(work[following - 1], launches).start, idle.start)
        is_known = unseen.between(since, idle.end) == 0
        span_ns += int(work.end.max() - work.start[0] - idle.duration[~is_known].sum())
        idle_ns += int(idle.duration[is_known].sum())
        # Each gap ends with some kernel, and only waits before its launch can have delayed it.
        launch = launch_of(work[following], launches)
        delays = Spans.of(launch.thread, idle.start, np.minimum(idle.end, launch.start))
        delays = delays[is_known & (delays.thread != NOBODY) & (delays.duration > 0)]
        for thread in np.unique(delays.thread):
            waits = timeline.waits[timeline.waits.thread == thread]
            stalled.append(waits.during(delays[delays.thread == thread]))
    waits = Stalls.join(stalled)
    by_holder = sum_by(holder_of + 1, blame(waits, timeline.causes), 0)[1:]
    ranked = [(int(h), float(by_holder[h])) for h in np.argsort(-by_holder) if by_holder[h] > 0]
    return GpuIdle(span_ns, idle_ns, round(waits.ns.sum()), ranked)
