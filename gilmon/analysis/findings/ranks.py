"""Findings from comparing the ranks: who was late, and who stopped."""

import statistics
from collections.abc import Iterator

from gilmon.analysis.findings import words
from gilmon.analysis.job.breakdowns import lateness
from gilmon.analysis.job.clocks import ClockFix
from gilmon.analysis.job.results import Finding, Job
from gilmon.analysis.summary import RankSummary

# Some rank is always last. It is a finding once that costs this much of the job's time.
_STRAGGLER_SHARE = 0.05
_LATE_AT_THE_END_NS = 100_000_000
# The ranks of a killed job are all at different points; only those that stood still were stuck.
_STUCK_NS = 500_000_000
_CAUSE_WORDS = {
    "gil": "it was waiting for the GIL",
    "gc": "it was collecting garbage",
    "data": "it was waiting for data",
    "cpu": "it was waiting for a CPU",
    "other": "not because of the GIL, garbage collection, data or a busy CPU",
}


def _ended_well(rank: RankSummary) -> bool:
    return rank.main.facts.complete and not rank.main.facts.error


def stopped_ranks(job: Job) -> Iterator[Finding]:
    ranks = list({rank.rank: rank for rank in job.ranks if rank.rank is not None}.values())
    if len(ranks) < 2 or not any(rank.steps.number for rank in ranks):
        return

    def progress(rank: RankSummary) -> tuple[int, bool]:
        return max(rank.steps.number, default=-1), rank.ending.reached_collective

    furthest = max(map(progress, ranks))
    ahead = [rank for rank in ranks if progress(rank) == furthest]
    behind = [rank for rank in ranks if progress(rank) < furthest]
    if all(map(_ended_well, ranks)):
        # Under DDP's `join()`, a rank out of data takes part in the others' collectives.
        behind = [rank for rank in behind if not rank.ending.reached_collective]
    if not behind or not any(r.main.facts.complete or r.ending.idle_ns >= _STUCK_NS for r in ahead):
        return
    first = min(behind, key=progress)
    last_step = progress(first)[0]
    if last_step < 0 and not furthest[1]:
        return  # Only some ranks mark steps.
    behind = [rank for rank in behind if progress(rank) == progress(first)]
    was_killed = not first.main.facts.complete and first.ending.idle_ns < _STUCK_NS
    message = f"{words.ranks(rank.rank for rank in behind)} stopped "
    message += f"after step {last_step}" if last_step >= 0 else "before the first step"
    if was_killed:
        message += " or a moment later: it was killed, which loses the end of a recording"
    if first.ending.stack:
        message += f", and was last seen at {words.position(first.ending.stack)}"
    if first.main.facts.error:
        message += f" ({first.main.facts.error})"
    others, ending = words.capitalized(words.ranks(rank.rank for rank in ahead)), ahead[0].ending
    if furthest[1] or ending.stack:
        message += f". {others} went on to step {furthest[0] + 1} and waited"
        message += f" in {ending.collective or 'a collective'}" if furthest[1] else ""
        message += f" at {words.position(ending.stack)}" if ending.stack else ""
    else:
        message += f". {others} went on to step {furthest[0]}"
    if not was_killed and not first.main.facts.error:
        message += ". Every rank must take as many steps; for uneven data use DDP's `join()`"
    yield Finding("rank_stopped", words.capitalized(f"{message}."))


def stragglers(job: Job) -> Iterator[Finding]:
    if job.steps is None or job.estimates is None:
        return
    steady = [late for late in job.stragglers if late.step >= job.steps.first_steady]
    total_ns = job.estimates.step * len(steady)
    others = len({rank.rank for rank in job.ranks if rank.rank is not None}) - 1
    for late in lateness(steady)[:3]:
        rank, cause, late_ns = late.worst.rank, late.worst.cause, late.late_ns
        if late_ns >= _STRAGGLER_SHARE * total_ns:
            yield Finding(
                "straggler",
                f"Rank {rank} came last in {late.steps:,} of "
                f"{words.counted(len(steady), 'step')}, by "
                f"{words.duration(late_ns)} in all "
                f"({words.percent(late_ns / total_ns)} of the job's time): {_CAUSE_WORDS[cause]}. "
                f"With {words.counted(others, 'other rank')} waiting, that is "
                f"{words.duration(late_ns * others)} of idle ranks.",
            )


def late_at_the_end(job: Job) -> Iterator[Finding]:
    """Validation or a checkpoint on one rank, after the last step."""
    ranks = [rank for rank in job.ranks if rank.rank is not None and rank.ending.in_collectives_ns]
    if len({rank.rank for rank in ranks}) < 2 or not all(map(_ended_well, ranks)):
        return
    if len({max(rank.steps.number, default=-1) for rank in ranks}) > 1:
        return
    last, *others = sorted(ranks, key=lambda rank: rank.ending.in_collectives_ns)
    late_ns = statistics.median(rank.ending.in_collectives_ns for rank in others)
    late_ns -= last.ending.in_collectives_ns
    if late_ns >= max(_STRAGGLER_SHARE * (last.main.end - last.main.start), _LATE_AT_THE_END_NS):
        yield Finding(
            "straggler",
            f"{'After the last step, rank' if last.steps.number else 'Rank'} {last.rank} kept the "
            f"others waiting in {others[0].ending.collective or 'collectives'} for "
            f"{words.duration(late_ns)}.",
        )


def describe_clocks(fixes: dict[int | None, ClockFix]) -> Iterator[str]:
    if moved := [fix for fix in fixes.values() if fix.shift_ns]:
        shift = words.duration(max(abs(fix.shift_ns) for fix in moved))
        error = words.duration(max(fix.error_ns or 0 for fix in moved))
        yield (
            f"Clocks differed by up to {shift}. Aligned on collectives, the error left is {error}."
        )
    if adrift := [rank for rank, fix in fixes.items() if fix.error_ns is None and rank is not None]:
        yield f"No collectives matched for {words.ranks(adrift)}, so that clock is not aligned."
