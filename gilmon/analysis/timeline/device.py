"""When a rank's GPU surely had work and surely had none, and what that makes of a stall.

A stall is *hidden* if the GPU had work from before it until the thread next waited for that work:
without the stall, the thread would only have waited longer. It is *bare* if the GPU had run dry and
was waiting for that thread. Of any other stall, the calls alone cannot tell.
"""

import re
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gilmon.activities import Activity
from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline import kinds
from gilmon.analysis.timeline.kinds import Evidence
from gilmon.analysis.timeline.stalls import Stalls
from gilmon.analysis.timeline.steps import launch_of, on_threads, unseen_by_torch
from gilmon.analysis.timeline.threads import Threads
from gilmon.intervals import (
    FOREVER,
    Coverage,
    Numbering,
    containing,
    gaps,
    intersect,
    sum_by,
    union,
)
from gilmon.model import NOBODY, Activities, DeviceCalls, Floats, Ints, Mask, Rank, Spans

_COLLECTIVES = re.compile(r"(void )?(nccl\w*Kernel|rccl|mscclKernel)")
Some = TypeVar("Some", bound=Stalls)


@dataclass(frozen=True)
class Gaps(Spans):
    """Times between two kernels. `thread` launched the second, and is NOBODY if that is unknown."""

    launched: Ints
    # It is not where torch.profiler may have missed some kernels.
    is_known: Ints

    def until_launch(self) -> Spans:
        """Only a stall before that launch can have made the gap."""
        spans = Spans(self.thread, self.start, np.minimum(self.end, self.launched))
        return spans[(self.is_known == 1) & (spans.duration > 0)]


def are_collectives(rank: Rank, kernels: DeviceCalls) -> Mask:
    return np.array([bool(_COLLECTIVES.match(name)) for name in rank.torch.names], bool)[
        kernels.name
    ]


def kernels_by_device(rank: Rank) -> list[DeviceCalls]:
    main, kernels = rank.processes[0], rank.torch.kernels
    kernels = kernels[(kernels.end > main.start) & (kernels.start < main.end)]
    device = Numbering[object]().of(pid for pid, _ in rank.torch.lanes)[kernels.thread]
    return [kernels[device == index].by_start() for index in np.unique(device)]


def gaps_between(rank: Rank, work: DeviceCalls) -> Gaps:
    idle = gaps(work)[1:-1]
    following = np.searchsorted(work.start, idle.end)
    launches = rank.torch.launches
    # The GPU may have been busy all through a gap with kernels launched while nobody looked. It can
    # run behind, so that goes back to the launch of the kernel before the gap.
    since = np.minimum(launch_of(work[following - 1], launches).start, idle.start)
    is_known = Coverage(unseen_by_torch(rank)).between(since, idle.end) == 0
    thread = launch_of(work[following], on_threads(rank, launches)).thread
    return Gaps.of(
        thread, idle.start, idle.end, launch_of(work[following], launches).start, is_known
    )


def seen_steps(rank: Rank, steps: Spans) -> Mask:
    seen: Mask = (
        Coverage(unseen_by_torch(rank)).within(steps) <= guess.UNSEEN_STEP_SHARE * steps.duration
    )
    return seen


def without_spinning(cpu_ns: Floats | Ints, waited_ns: Floats | Ints) -> Floats:
    """A thread spins while it waits for a GPU, unless the program has asked it to sleep."""
    return np.where(2 * cpu_ns > waited_ns, np.maximum(cpu_ns - waited_ns, 0), cpu_ns)


class Device:
    """Its spans are on the thread that stands for a team."""

    def __init__(self, rank: Rank, threads: Threads, blocks: Stalls, steps: Spans) -> None:
        self._threads = threads
        self.waits = blocks[blocks.kind == kinds.DEVICE]
        marks = (
            replace(p.activities, thread=threads.team[p.activities.thread + first])
            for p, first in zip(rank.processes, threads.first, strict=False)
        )
        known = Activities.join(list(marks))
        self.busy = Spans.join([known.of_kind(Activity.DEVICE_BUSY)])
        self.dry = Spans.join([known.of_kind(Activity.DEVICE_DRY)])
        self.drains = self.dry
        devices = kernels_by_device(rank)
        self.is_used = np.array([p.facts.uses_device for p in rank.processes])[threads.process_of]
        self.is_used[threads.process_of == 0] |= bool(devices)
        # No step is shorter than its kernels take, if the trace has those.
        self.work_ns = 0.0
        # A collective's kernel spins while it waits for another rank, which is no work.
        devices = [work for all_ in devices if len(work := all_[~are_collectives(rank, all_)])]
        if len(steps) and devices:
            self.work_ns = max(_work_of_a_step(rank, work, steps) for work in devices)
        if len(steps) and len(devices) == 1:
            self._add_kernels(rank, devices[0], int(threads.team[steps.thread[-1]]))
        self._blocks = blocks[(blocks.kind != kinds.DEVICE) & blocks.are(Evidence.EXACT)]
        if len(self.busy):
            self._cut_at_orders()

    def _cut_at_orders(self) -> None:
        """A stall also delays whatever the thread then asks of another. If it comes to wait for
        that one, the GPU cannot have hidden the stall."""
        threads, blocks = self._threads, self._blocks[self._blocks.waker != NOBODY]
        parts = []
        for team in np.unique(self.busy.thread).tolist():
            own = blocks[threads.team[blocks.thread] == team]
            awaited_ns = sum_by(threads.role[own.waker], own.ns, len(threads))
            is_awaited = awaited_ns > guess.CALM_STEP_SHARE * threads.lives.duration[team]
            asked = blocks[
                (threads.team[blocks.waker] == team) & is_awaited[threads.role[blocks.thread]]
            ]
            orders = np.append(0, np.sort(asked.end - asked.lag))
            busy = self.busy[self.busy.thread == team]
            last_order = orders[np.searchsorted(orders, busy.end) - 1]
            parts.append(Spans(busy.thread, np.maximum(busy.start, last_order), busy.end))
        self.busy = Spans.join(parts)

    def _add_kernels(self, rank: Rank, work: DeviceCalls, trainer: int) -> None:
        """The kernels show how long before each wait the GPU last ran dry."""
        idle = gaps_between(rank, work)
        breaks = idle[(idle.is_known == 0) | (idle.launched > idle.start)]
        resumed = np.append(work.start[0], breaks.end)
        ends = self.busy.end[self.busy.thread == trainer]
        lately = Coverage(work).between(ends - guess.KERNEL_TO_WAKE_NS, ends)
        ends = ends[lately > 0]
        since = resumed[np.searchsorted(resumed, ends) - 1]
        self.busy = Spans.join([self.busy, Spans.of(trainer, since, ends)])
        starved = gaps_between(rank, kernels_by_device(rank)[0]).until_launch()
        self.dry = Spans.join([self.dry, Spans.of(trainer, starved.start, starved.end)])

    def hidden(self, stalls: Some) -> Some:
        return self._during(stalls, self.busy, Spans.empty())

    def bare(self, stalls: Some) -> Some:
        return self._during(stalls, self.dry, self.busy)

    def exposed(self, stalls: Some) -> Some:
        """Returns all but the hidden parts."""
        teams = np.unique(self.busy.thread)
        others = stalls[~np.isin(self._threads.team[stalls.thread], teams)]
        return type(stalls).join(
            [others, self._during(stalls, Spans.of(teams, 0, FOREVER), self.busy)]
        )

    def while_blocked(self, indirect: Some) -> Some:
        """An indirect wait may come before the block that it prolongs. What the GPU did then says
        nothing of its cost."""
        if not len(self.busy) and not len(self.dry):
            return indirect[:0]
        blocks = replace(self._blocks, thread=self._threads.team[self._blocks.thread])
        return self._during(
            indirect, blocks[np.isin(self._blocks.thread, indirect.thread)], Spans.empty()
        )

    def _during(self, stalls: Some, spans: Spans, but_not: Spans) -> Some:
        pieces = []
        for team in np.unique(spans.thread).tolist():
            own, others = (some[some.thread == team] for some in (spans, but_not))
            windows = intersect(union(own), gaps(others))[0]
            pieces.append(stalls[self._threads.team[stalls.thread] == team].during(windows))
        return type(stalls).join(pieces)


def _work_of_a_step(rank: Rank, work: DeviceCalls, steps: Spans) -> float:
    """Takes the median, since the first steps that a profiler sees may tune their kernels."""
    work = work.without_overlaps(np.ones(len(work), bool))
    launched = np.minimum(launch_of(work, rank.torch.launches).start, work.start)
    work_ns = sum_by(containing(steps, launched) + 1, work.duration, len(steps) + 1)[1:]
    work_ns = work_ns[seen_steps(rank, steps) & (work_ns > 0)]
    return float(np.median(work_ns)) if len(work_ns) else 0
