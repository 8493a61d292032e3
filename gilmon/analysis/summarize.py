"""Reduces one rank to its summary: a timeline, what its waits cost, and the views of both."""

from collections.abc import Iterator

from msgspec.structs import replace

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import (
    Ending,
    RankSummary,
    Selection,
    Slack,
    StartUp,
    ThreadSummary,
    identity_of,
)
from gilmon.analysis.timeline import Costs, Paths, Timeline, indirect_waits
from gilmon.analysis.timeline.clipping import clipped
from gilmon.analysis.timeline.stretch import Recording, Stretch
from gilmon.analysis.timeline.threads import Threads
from gilmon.analysis.views import collectives, ops, threads
from gilmon.analysis.views.blocking import costly_stacks, who_blocks_whom
from gilmon.analysis.views.gpu import gpu_idle
from gilmon.analysis.views.holders import find_holders
from gilmon.analysis.views.long_waits import longest_stop_request
from gilmon.analysis.views.loops import find_loops
from gilmon.analysis.views.places import blocked_places
from gilmon.analysis.views.pools import find_pools
from gilmon.analysis.views.starvation import most_starved
from gilmon.analysis.views.steps import step_figures
from gilmon.analysis.views.tables import Columns, tables_of
from gilmon.analysis.what_if.deadlines import paces
from gilmon.analysis.what_if.pool_size import pool_size
from gilmon.analysis.what_if.replay import without_slack
from gilmon.analysis.what_if.workloads import workloads
from gilmon.intervals import FOREVER
from gilmon.model import Rank


def has_window(rank: Rank, selection: Selection) -> bool:
    return selection.window is None or bool(Recording(rank, selection).window())


def summarize(rank: Rank, selection: Selection) -> RankSummary:
    recording = Recording(rank, selection)
    stretch, early = counted_stretch(recording)
    summary = _summarize(stretch, selection)
    if early is not None:
        _add_start_up(summary, early)
    # These are of the whole rank, as in a merge, or a merged trace would seem to need a new shift.
    summary.all_syncs = collectives.find_syncs(rank, recording.steps)
    summary.identity = identity_of(rank.processes[0])
    summary.recorded_until = rank.processes[0].end
    if summary.main.end < summary.recorded_until:
        summary.ending = Ending(summary.ending.idle_ns, is_cut_off=True)
    return summary


def counted_stretch(recording: Recording) -> tuple[Stretch, RankSummary | None]:
    """Also returns the summary of the start-up, if that is left out."""
    start, end = recording.window() or (0, FOREVER)
    if (begins := recording.start_up_end(start, end)) is None:
        return recording.cut(start, end), None
    early = _summarize(recording.cut(start, begins), recording.selection)
    lost_ns = _start_up(early).lost_ns
    # In a block of the user's own choosing, a first step that is slow for the GIL is a step.
    is_chosen = not (recording.serving_start or early.main.facts.is_whole_program)
    if is_chosen and guess.is_most(lost_ns, early.main.counted_ns):
        return recording.cut(start, end), None
    return recording.cut(begins, end, follows_start_up=True), early


def _add_start_up(summary: RankSummary, early: RankSummary) -> None:
    before = {process.facts.pid: process for process in early.processes}
    for process in summary.processes:
        if first := before.pop(process.facts.pid, None):
            process.start = first.start
            process.start_up_ns = first.counted_ns
            process.unrecorded_ns += first.unrecorded_ns
            process.own_work_ns += first.own_work_ns
    # The workers that are left lived in start-up alone.
    summary.processes += (
        replace(gone, threads=[], victims=[], start_up_ns=gone.counted_ns)
        for gone in before.values()
    )
    summary.start_up = _start_up(early)


def _start_up(early: RankSummary) -> StartUp:
    """Set-up fills the heap, so its collections are a part of it."""
    victims = early.main.victims

    def is_contended(victim: ThreadSummary) -> bool:
        kept_ns = victim.kept_ns - victim.delay_ns
        is_stall = min(kept_ns, victim.max_wait_ns) >= guess.LONG_STALL_NS
        return is_stall or guess.is_contention(kept_ns / max(victim.life_ns, 1))

    return StartUp(
        lost_ns=max((victim.waited_ns + victim.indirect_ns for victim in victims), default=0),
        is_contended=any(map(is_contended, victims)),
        worst=max(early.holders, key=lambda holder: holder.cost_ns - holder.delay_ns, default=None),
        steps=early.steps.rows,
        longest_freeze_ns=max((loop.longest_ns for loop in early.loops), default=0),
    )


def find_costs(stretch: Stretch, selection: Selection) -> tuple[Costs, Slack]:
    timeline = Timeline(
        stretch.rank, Threads(stretch.rank, selection, stretch.training), stretch.steps
    )
    paths = Paths(timeline, stretch.steps)
    indirect, slack = without_slack(timeline, stretch.steps, paths.routes, *indirect_waits(paths))
    return Costs(paths, indirect), slack


def _summarize(stretch: Stretch, selection: Selection) -> RankSummary:
    rank = stretch.rank
    steps = stretch.whole_steps
    costs, slack = find_costs(stretch, selection)
    timeline = costs.timeline
    holders, holder_of = find_holders(costs)
    processes = threads.process_summaries(costs, stretch.training is not None, paces(costs))
    op_costs, wait_sites = ops.ops_and_wait_sites(timeline)
    return RankSummary(
        rank=rank.number,
        world_size=rank.world_size,
        processes=processes,
        holders=holders,
        wait_sites=wait_sites,
        blocking=who_blocks_whom(timeline),
        stacks=costly_stacks(costs),
        ops=op_costs,
        gpu=gpu_idle(costs, holder_of, bool(len(steps))),
        steps=step_figures(costs, steps, holders, holder_of),
        syncs=collectives.find_syncs(rank, steps, costs.ledger(timeline.threads.training)),
        groups=collectives.group_syncs(rank, steps, costs.ledger(timeline.threads.training)),
        ending=collectives.ending(timeline, steps),
        time=threads.time_spent(costs, stretch.steps),
        places=blocked_places(costs),
        pools=find_pools(costs.paths, pool_size),
        starved=most_starved(timeline, steps),
        slack=slack,
        workloads=workloads(costs.paths, steps),
        stop_request=longest_stop_request(timeline),
        loops=find_loops(costs, steps, stretch.follows_start_up),
    )


def tables_of_rank(
    rank: Rank, summary: RankSummary, selection: Selection
) -> Iterator[tuple[str, Columns]]:
    # The rank may still be being recorded.
    if rank.processes[0].end > summary.recorded_until:
        rank = clipped(rank, 0, summary.recorded_until)
    recording = Recording(rank, selection)
    stretch, _ = counted_stretch(recording)
    costs, _ = find_costs(stretch, selection)
    return tables_of(costs, summary, recording.steps, stretch.whole_steps)
