"""How much of the GPU's idle time coincides with the launching thread's wait for the GIL."""

import numpy as np

from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.holders import Holders
from gilmon.analysis.rank.steps import on_threads, unseen_by_torch
from gilmon.analysis.summary import GpuIdle
from gilmon.intervals import FOREVER, Coverage, gaps, intersect, sum_by
from gilmon.model import DeviceCalls, Floats, Ints, Mask, Rank, Spans


def gpu_idle(rank: Rank, contention: Contention, holders: Holders) -> GpuIdle | None:
    torch, process = rank.torch, contention.process
    kernels = torch.kernels[
        (torch.kernels.end > process.start) & (torch.kernels.start < process.end)
    ]
    if not len(kernels):
        return None
    launches = on_threads(rank, torch.launches)
    launches = launches[np.argsort(launches.correlation, kind="stable")]
    devices = list(dict.fromkeys(pid for pid, _ in torch.lanes))
    device = np.array([devices.index(pid) for pid, _ in torch.lanes])[kernels.thread]

    span_ns = idle_ns = folded_ns = 0
    folded, folded_blame = contention.folded_waits, contention.folded_blame
    folded_caused = np.zeros(len(folded_blame))
    stalls, unseen = [], Coverage(unseen_by_torch(rank))
    for index in np.unique(device):
        work = kernels[device == index].by_start()
        idle = gaps(work)[1:-1]
        # The GPU may have been busy all through a gap with kernels launched while nobody looked.
        # It can run behind, so that goes back to the launch of the kernel before the gap.
        before = work.correlation[np.searchsorted(work.start, idle.end) - 1]
        rows, found = _launch_of(before, launches)
        since = np.where(found, np.append(launches.start, 0)[rows], idle.start)
        is_known = unseen.between(np.minimum(since, idle.start), idle.end) == 0
        span_ns += int(work.end.max() - work.start[0] - idle.duration[~is_known].sum())
        idle = idle[is_known]
        idle_ns += int(idle.duration.sum())
        # Each gap ends with some kernel. Only waits before that kernel's launch can have delayed
        # it.
        wanted = work.correlation[np.searchsorted(work.start, idle.end)]
        rows, found = _launch_of(wanted, launches)
        idle, launch = idle[found], launches[rows[found]]
        delays = Spans.of(launch.thread, idle.start, np.minimum(idle.end, launch.start))
        delays = delays[delays.duration > 0]
        for thread in np.unique(delays.thread):
            waits = contention.waits[contention.waits.thread == thread]
            own = delays[delays.thread == thread]
            stalls.append(intersect(waits, own)[0])
            folded_ns += round((folded.waited * _share_in(folded, own, thread)).sum())
            folded_caused += folded_blame.caused * _share_in(folded_blame, own, thread)
    stalled = Spans.join(stalls)
    holder = np.append(holders.of_piece, holders.of_folded)
    caused = np.append(contention.caused_to(stalled), folded_caused)
    by_holder = sum_by(holder[holder >= 0], caused[holder >= 0], 0)
    ranked = [(int(h), float(by_holder[h])) for h in np.argsort(-by_holder) if by_holder[h] > 0]
    return GpuIdle(span_ns, idle_ns, int(stalled.duration.sum()) + folded_ns, ranked)


def _share_in(folded: Spans, delays: Spans, thread: int) -> Floats:
    inside = Coverage(delays).within(folded) * (folded.thread == thread)
    share: Floats = inside / np.maximum(folded.duration, 1)
    return share


def _launch_of(correlations: Ints, launches: DeviceCalls) -> tuple[Ints, Mask]:
    """Each one's row in `launches`, sorted by correlation id, and whether it has one."""
    rows = np.searchsorted(launches.correlation, correlations)
    return rows, np.append(launches.correlation, FOREVER)[rows] == correlations
