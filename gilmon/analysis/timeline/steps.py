"""Finds a rank's steps and the threads that train."""

from dataclasses import replace

import numpy as np

from gilmon.activities import Activity
from gilmon.intervals import FOREVER, gaps, group, union
from gilmon.model import NOBODY, DeviceCalls, Ints, Mask, Rank, S, Spans, Steps, is_autograd

_STEP_PREFIX = "ProfilerStep#"


def on_threads(rank: Rank, spans: S) -> S:
    """Returns torch's spans on the training process's threads, numbered as those are."""
    if not rank.processes:
        return spans
    main = rank.processes[0]
    index = {(rank.torch_pid or main.facts.pid, t.tid): i for i, t in enumerate(main.threads)}
    threads: Ints = np.array([index.get(lane, -1) for lane in rank.torch.lanes], np.int64)  # type: ignore[arg-type]
    spans = replace(spans, thread=threads[spans.thread])
    return spans[(spans.thread >= 0) & (spans.end > main.start) & (spans.start < main.end)]


def unseen_by_torch(rank: Rank) -> Spans:
    """Returns when torch.profiler was muted, or between two of its windows."""
    muted = [process.activities.of_kind(Activity.MUTED) for process in rank.processes[:1]]
    return union(Spans.join([*muted, gaps(rank.torch.windows)[1:-1]]))


def launch_of(kernels: DeviceCalls, launches: DeviceCalls) -> Spans:
    """Returns the launch of each kernel. One that has none gets the thread NOBODY and FOREVER."""
    order = np.argsort(launches.correlation, kind="stable")
    known = np.append(launches.correlation[order], FOREVER)
    rows = np.searchsorted(known, kernels.correlation)
    rows = np.where(known[rows] == kernels.correlation, np.append(order, -1)[rows], -1)
    return Spans.join([launches, Spans.of([NOBODY], FOREVER, FOREVER)])[rows]


def find_steps(rank: Rank) -> Steps:
    """Takes the program's own marks, else torch's ProfilerStep#N, else the optimizer's steps."""
    marked = rank.processes[0].steps if rank.processes else Steps.empty()
    if len(marked) and rank.processes[0].facts.explicit_steps:
        return marked
    torch = rank.torch
    scheduled = on_threads(rank, torch.regions[torch.named(torch.regions, _STEP_PREFIX)]).by_start()
    scheduled = scheduled[scheduled.end > _hand_over(rank, marked)]
    digits = [torch.names[name].removeprefix(_STEP_PREFIX) for name in scheduled.name.tolist()]
    numbers = np.array([int(d) if d.isdecimal() and len(d) < 18 else -1 for d in digits], np.int64)
    if (numbers >= 0).any():
        return Steps.of(scheduled.thread, scheduled.start, scheduled.end, numbers)[numbers >= 0]
    return marked if len(marked) else _optimizer_steps(rank)


def _hand_over(rank: Rank, marked: Spans) -> int:
    """Returns when gilmon's profiler gave way to the program's own, or 0.

    Until then it saw the ProfilerStep#N of the other's `wait` steps, which stand for no window.
    """
    if not len(marked) or all(kind != "profiler" for kind, _ in rank.processes[0].facts.notices):
        return 0
    own_work = rank.processes[0].activities.of_kind(Activity.OWN_WORK)
    return int(own_work.end[own_work.start < marked.end[-1]].max(initial=0))


def _optimizer_steps(rank: Rank) -> Steps:
    torch = rank.torch
    calls = on_threads(rank, torch.regions[torch.named(torch.regions, "Optimizer.step#")])
    if not len(calls):
        return Steps.empty()
    _, optimizer = group(calls.name, calls.thread)
    calls = calls[optimizer == np.bincount(optimizer).argmax()]
    calls = calls[np.argsort(calls.end)]
    began = rank.processes[0].start if rank.processes else calls.start[0]
    return Steps.of(
        calls.thread, np.append(began, calls.end[:-1]), calls.end, np.arange(len(calls))
    )


def autograd_threads(rank: Rank) -> Mask:
    names = [thread.kernel_name for thread in rank.processes[0].threads]
    return np.array([is_autograd(name) for name in names], bool)


def training_threads(rank: Rank, steps: Spans) -> Mask:
    """Marks the threads that step, and autograd's."""
    training = autograd_threads(rank)
    backward = rank.torch.ops[rank.torch.named(rank.torch.ops, "autograd::engine::")]
    training[on_threads(rank, backward).thread] = True
    training[steps.thread] = True
    return training
