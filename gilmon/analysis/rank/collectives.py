"""A rank's time in collectives, step by step, and what else it lost on the way to them."""

import re
from dataclasses import dataclass

import numpy as np

from gilmon.activities import Activity
from gilmon.analysis.rank.steps import on_threads, unseen_by_torch
from gilmon.analysis.summary import Ending, SyncEnds, Syncs
from gilmon.intervals import FOREVER, Coverage, containing, run_starts, sum_by, union
from gilmon.model import Ints, Rank, Spans, Steps

_CPU_COLLECTIVES = ("gloo:", "mpi:")
_GPU_COLLECTIVES = re.compile(r"(void )?(nccl\w*Kernel|rccl|mscclKernel)")
_UNSEEN_SHARE = 0.01


@dataclass
class Losses:
    """When the training threads were held up, by cause."""

    gil: Coverage
    gc: Coverage
    data: Coverage
    # The recording's own steps, which have their time on the run queue.
    marked_steps: Steps

    @classmethod
    def none(cls) -> "Losses":
        nothing = Coverage(Spans.empty())
        return cls(nothing, nothing, nothing, Steps.empty())


def torch_syncs(rank: Rank, steps: Steps, losses: Losses) -> Syncs:
    """From torch's events. `c10d::allreduce_` and `nccl:all_reduce` only enqueue: the wait is in
    the kernel, or in the slice on gloo's own thread."""
    torch = rank.torch
    on_cpu = torch.regions[torch.named(torch.regions, *_CPU_COLLECTIVES)]
    is_collective = np.array([bool(_GPU_COLLECTIVES.match(name)) for name in torch.names], bool)
    kernels = torch.kernels[is_collective[torch.kernels.name]]
    # The GPU may be a step behind. A kernel belongs to the step that launched it.
    launches = torch.launches[np.argsort(torch.launches.correlation, kind="stable")]
    rows = np.searchsorted(launches.correlation, kernels.correlation)
    found = np.append(launches.correlation, FOREVER)[rows] == kernels.correlation
    launched = np.where(found, np.append(launches.start, 0)[rows], kernels.start)
    issued = np.concatenate((on_cpu.start, launched))
    # A step of which torch missed a good part would seem to have spent little time in them.
    whole = Coverage(unseen_by_torch(rank)).within(steps) <= _UNSEEN_SHARE * steps.duration
    return _per_step(Spans.join([on_cpu, kernels]), issued, steps[whole], losses, False)


def own_syncs(rank: Rank, steps: Steps, losses: Losses) -> Syncs:
    """From gilmon's marks, for when torch.profiler is off. With gloo a rank waits for the others
    inside backward() or Work.wait(); with NCCL those return at once and say nothing."""
    if not rank.processes or rank.processes[0].facts.backend != "gloo":
        return Syncs()
    spans = rank.processes[0].activities.of_kind(Activity.BACKWARD, Activity.COLLECTIVE)
    return _per_step(spans, spans.start, steps, losses, True)


def sync_ends(rank: Rank, steps: Steps) -> list[SyncEnds]:
    """What clocks are aligned on, the best way first."""
    ways = (way(rank, steps, Losses.none()) for way in (torch_syncs, own_syncs))
    return [SyncEnds(syncs.step, syncs.end) for syncs in ways]


def _per_step(
    spans: Spans, issued: Ints, steps: Steps, losses: Losses, include_stalls: bool
) -> Syncs:
    step = containing(steps, issued)
    spans, step = spans[step >= 0], step[step >= 0]
    if not len(spans):
        return Syncs()
    order = np.lexsort((spans.start, step))
    spans, step = spans[order], step[order]
    # Collectives overlap. Each counts only from where the earlier ones had ended.
    reach = np.maximum.accumulate(spans.end)
    own = Spans.of(0, np.maximum(spans.start, np.append(0, reach[:-1])), reach)
    inside = own.duration
    if include_stalls:  # A rank that is held up in there is not waiting for the others.
        inside = np.maximum(inside - losses.gil.within(own) - losses.gc.within(own), 0)
    firsts = run_starts(step)
    rows, end = step[firsts], reach[np.roll(firsts, -1)]
    # A stall after one step's last collective makes the rank late for the next step's.
    follows = np.diff(rows, prepend=-2) == 1
    windows = Spans.of(0, np.where(follows, np.roll(end, 1), steps.start[rows]), end)
    queued = losses.marked_steps
    queued_in_step = np.zeros(len(steps), np.int64)
    step_of_reading = containing(steps, queued.start + queued.duration // 2)
    queued_in_step[step_of_reading[step_of_reading >= 0]] = queued.run_queue[step_of_reading >= 0]
    return Syncs(
        step=steps.number[rows].tolist(),
        inside=sum_by(np.cumsum(firsts) - 1, inside, len(rows)).astype(np.int64).tolist(),
        end=end.tolist(),
        gil=losses.gil.within(windows).tolist(),
        gc=losses.gc.within(windows).tolist(),
        data=losses.data.within(windows).tolist(),
        cpu=queued_in_step[rows].tolist(),
    )


def ending(rank: Rank, steps: Steps) -> Ending:
    main, torch = rank.processes[0], rank.torch
    last_step = int(steps.end[-1]) if len(steps) else main.start
    later = main.activities[main.activities.start > last_step]
    barriers = later.of_kind(Activity.BARRIER)
    before_barrier = later[later.start < (barriers.start[0] if len(barriers) else FOREVER)]
    named = torch.regions[torch.named(torch.regions, *_CPU_COLLECTIVES, "nccl:")]
    named = named[named.start > last_step].by_start()
    collective = torch.names[named.name[-1]] if len(named) else ""
    seen_by_torch = bool(collective) and "barrier" not in collective and not len(barriers)
    stepping = main.threads[steps.thread[-1]] if len(steps) else next(iter(main.threads), None)
    return Ending(
        idle_ns=main.end - last_step,
        in_collectives_ns=int(
            union(later.of_kind(Activity.COLLECTIVE, Activity.BARRIER)).duration.sum()
        ),
        reached_collective=seen_by_torch
        or bool(len(before_barrier.of_kind(Activity.BACKWARD, Activity.COLLECTIVE))),
        collective=collective or ("barrier" if len(barriers) else ""),
        stack=stepping.last_seen if stepping else (),
    )


def data_waits(rank: Rank) -> Spans:
    """When the training process was fetching a batch."""
    torch = rank.torch
    fetches = on_threads(rank, torch.regions[torch.named(torch.regions, "enumerate(DataLoader)")])
    return Spans.join([fetches, rank.processes[0].activities.of_kind(Activity.DATA)])
