"""A rank's time in collectives, step by step, and what else it lost on the way to them."""

import numpy as np

from gilmon.activities import FIRST_GROUP, Activity
from gilmon.analysis.summary import Ending, Syncs
from gilmon.analysis.timeline import Account, Ledger, Stalls, Timeline
from gilmon.analysis.timeline.device import are_collectives, seen_steps
from gilmon.analysis.timeline.steps import launch_of
from gilmon.intervals import FOREVER, containing, heaviest, intersect, run_starts, sum_by, union
from gilmon.model import NOBODY, Ints, Rank, Spans, Steps

_CPU_COLLECTIVES = ("gloo:", "mpi:")
# A mark ends within this time of the thread having the GIL back.
_RESUMING_NS = 200_000


def find_syncs(rank: Rank, steps: Steps, ledger: Ledger | None = None) -> list[Syncs]:
    """Returns both ways of seeing them, the better first. With no ledger it finds only ends."""
    return [_torch_syncs(rank, steps, ledger), _own_syncs(rank, steps, ledger)]


def _torch_syncs(rank: Rank, steps: Steps, ledger: Ledger | None) -> Syncs:
    """Reads torch's events. `c10d::allreduce_` and `nccl:all_reduce` only enqueue: the wait is in
    the kernel, or in the slice on gloo's own thread."""
    torch = rank.torch
    # torch's events do not say which group a collective was in.
    if not torch.names or (rank.processes and _has_groups(rank)):
        return Syncs()
    on_cpu = torch.regions[torch.named(torch.regions, *_CPU_COLLECTIVES)]
    kernels = torch.kernels[are_collectives(rank, torch.kernels)]
    # The GPU may be a step behind. A kernel belongs to the step that launched it.
    launches = launch_of(kernels, torch.launches)
    launched = np.where(launches.thread == NOBODY, kernels.start, launches.start)
    seen = steps[seen_steps(rank, steps)]
    issued = np.append(on_cpu.start, launched)
    return _per_step(rank, Spans.join([on_cpu, kernels]), issued, seen, ledger, False)


def _own_syncs(rank: Rank, steps: Steps, ledger: Ledger | None) -> Syncs:
    """Reads gilmon's marks, for when torch.profiler is off. With gloo a rank waits for the others
    inside backward() or Work.wait(). With NCCL those return at once."""
    if not rank.processes:
        return Syncs()
    if rank.processes[0].facts.backend != "gloo":
        return Syncs() if ledger is None else _device_syncs(rank, steps, ledger)
    spans = rank.processes[0].activities.of_kind(Activity.BACKWARD, Activity.COLLECTIVE)
    return _per_step(rank, spans, spans.start, steps, ledger, True)


def _has_groups(rank: Rank) -> bool:
    return rank.processes[0].facts.backend == "gloo" and bool(rank.processes[0].facts.groups)


def group_syncs(rank: Rank, steps: Steps, ledger: Ledger) -> list[tuple[list[int], Syncs]]:
    main = rank.processes[0]
    found = []
    for number, ranks in enumerate(main.facts.groups if _has_groups(rank) else ()):
        spans = main.activities.of_kind(FIRST_GROUP + number)
        found.append((ranks, _per_step(rank, spans, spans.start, steps, ledger, True)))
    return [(ranks, syncs) for ranks, syncs in found if syncs.step]


def _device_syncs(rank: Rank, steps: Steps, ledger: Ledger) -> Syncs:
    """A rank's GPU waits for the others, so the rank does wherever it waits for all of its GPU's
    work. Those moments need not be at a collective's end, so they align no clocks."""
    drained = ledger.drained_at
    spans = Spans.join([ledger.device_busy, Spans.of(0, drained, drained)])
    steps = steps[np.isin(np.arange(len(steps)), containing(steps, drained))]
    spans = intersect(spans, steps)[0]
    return _per_step(rank, spans, spans.start, steps, ledger, False)


def _per_step(
    rank: Rank, spans: Spans, issued: Ints, steps: Steps, ledger: Ledger | None, has_stalls: bool
) -> Syncs:
    step = containing(steps, issued)
    order = np.lexsort((spans.start, step))[np.count_nonzero(step < 0) :]
    if not len(order):
        return Syncs()
    spans = spans[order]
    step = step[order]
    # Collectives overlap. Each counts only from where the earlier ones had ended.
    reach = np.maximum.accumulate(spans.end)
    own = Spans.of(0, np.maximum(spans.start, np.append(0, reach[:-1])), reach)
    firsts = run_starts(step)
    rows = step[firsts]
    end = reach[np.roll(firsts, -1)]
    if ledger is None:
        return Syncs(step=steps.number[rows].tolist(), end=end.tolist())

    def stalled(windows: Spans) -> Ints:
        waited = ledger.waited.within(windows) + ledger.indirect.within(windows)
        return waited + ledger.collecting.within(windows)

    # A rank that is held up inside its own marks is not waiting for the others.
    inside = np.maximum(own.duration - stalled(own), 0) if has_stalls else own.duration
    # A stall after one step's last collective makes the rank late for the next step's.
    follows = np.diff(rows, prepend=-2) == 1
    windows = Spans.of(0, np.where(follows, np.roll(end, 1), steps.start[rows]), end)
    gc = ledger.collecting.within(windows) + ledger.kept_by_collections.within(windows)
    marked = rank.processes[0].steps
    step_of_mark = containing(steps, marked.start + marked.duration // 2)
    queued = sum_by(step_of_mark + 1, marked.run_queue, len(steps) + 1)[1:]
    # A mark lasts until the thread has the GIL again, which is after the collective.
    waits = ledger.waits[ledger.waits.is_folded == 0]
    resuming = containing(waits, end - _RESUMING_NS) if has_stalls else np.full(len(end), -1)
    left = np.where(resuming >= 0, np.append(waits.start, 0)[resuming], end)
    rest = Spans.of(0, np.clip(left, steps.start[rows], steps.end[rows]), steps.end[rows])
    return Syncs(
        afterwards=stalled(rest).tolist(),
        step=steps.number[rows].tolist(),
        inside=sum_by(np.cumsum(firsts) - 1, inside, len(rows)).astype(np.int64).tolist(),
        end=end.tolist(),
        gil=(stalled(windows) - gc).tolist(),
        gc=gc.tolist(),
        data=ledger.fetching.within(windows).tolist(),
        cpu=queued[rows].astype(np.int64).tolist(),
    )


def ending(timeline: Timeline, steps: Steps) -> Ending:
    rank = timeline.rank
    main = rank.processes[0]
    torch = rank.torch
    last_step = int(steps.end[-1]) if len(steps) else main.start
    later = main.activities[main.activities.start > last_step]
    barriers = later.of_kind(Activity.BARRIER)
    before_barrier = later[later.start < (barriers.start[0] if len(barriers) else FOREVER)]
    named = torch.regions[torch.named(torch.regions, *_CPU_COLLECTIVES, "nccl:")]
    named = named[named.start > last_step].by_start()
    collective = torch.names[named.name[-1]] if len(named) else ""
    seen_by_torch = bool(collective) and "barrier" not in collective and not len(barriers)
    stepping = main.threads[steps.thread[-1]] if len(steps) else next(iter(main.threads), None)
    seen = Stalls.join([timeline.stalls[Account.WORK], timeline.blocks])
    seen = seen[(seen.thread == (steps.thread[-1] if len(steps) else NOBODY)) & (seen.site > 0)]
    seen = seen.during(Spans.of([0], last_step, FOREVER))
    return Ending(
        seen_at=timeline.sites[heaviest(seen.site, seen.ns)].stack if len(seen) else (),
        idle_ns=main.end - last_step,
        in_collectives_ns=int(
            union(later.of_kind(Activity.COLLECTIVE, Activity.BARRIER)).duration.sum()
        ),
        reached_collective=seen_by_torch
        or bool(len(before_barrier.of_kind(Activity.BACKWARD, Activity.COLLECTIVE))),
        collective=collective or ("barrier" if len(barriers) else ""),
        stack=stepping.last_seen if stepping else (),
    )
