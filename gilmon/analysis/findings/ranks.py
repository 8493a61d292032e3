"""Findings from comparing the ranks: who was late, and who stopped."""

from collections.abc import Iterator

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import words
from gilmon.analysis.findings.slow_steps import stall_sentence
from gilmon.analysis.job.clocks import ClockFix
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.job.stragglers import Straggler, lateness
from gilmon.analysis.summary import RankSummary
from gilmon.sites import Site

# Some rank is always last. It is a finding once that costs this much of the job's time.
_STRAGGLER_SHARE = 0.05
_STALL_SHARE = 0.005
_LEAST_LATE_NS = 10_000_000
_LATE_AT_THE_END_NS = 100_000_000
_CAUSE_WORDS = {
    "gil": "it was waiting for the GIL",
    "pause": "it was paused by another of its threads",
    "gc": "it was collecting garbage",
    "data": "it was waiting for data",
    "cpu": "it was waiting for a CPU",
    "other": "not because of the GIL, garbage collection, data or a busy CPU",
}


def stopped_ranks(job: Job) -> Iterator[Finding]:
    ranks = list({rank.rank: rank for rank in job.ranks if rank.rank is not None}.values())
    if len(ranks) < 2 or not any(rank.steps.number for rank in ranks):
        return

    def progress(rank: RankSummary) -> tuple[int, bool]:
        return max(rank.steps.number, default=-1), rank.ending.reached_collective

    furthest = max(map(progress, ranks))
    ahead = [rank for rank in ranks if progress(rank) == furthest]
    behind = [rank for rank in ranks if progress(rank) < furthest]
    behind = [rank for rank in behind if not _was_only_cut_off(rank)]
    if all(rank.has_ended_well for rank in ranks):
        # Under DDP's `join()`, a rank out of data takes part in the others' collectives.
        behind = [rank for rank in behind if not rank.ending.reached_collective]
    if not behind or not any(
        r.main.facts.complete or r.ending.idle_ns >= guess.STUCK_NS for r in ahead
    ):
        return
    first = min(behind, key=progress)
    last_step = progress(first)[0]
    if last_step < 0 and not furthest[1]:
        return  # Only some ranks mark steps.
    behind = [rank for rank in behind if progress(rank) == progress(first)]
    was_killed = not first.main.facts.complete and first.ending.idle_ns < guess.STUCK_NS
    message = f"{words.ranks(rank.rank for rank in behind)} stopped "
    message += f"after step {last_step}" if last_step >= 0 else "before the first step"
    if was_killed:
        message += " or a moment later: it was killed, which loses the end of a recording"
    if first.ending.stack:
        message += f", and was last seen at {words.position(Site(first.ending.stack))}"
    if first.main.facts.error:
        message += f" ({first.main.facts.error})"
    others = words.capitalized(words.ranks(rank.rank for rank in ahead))
    ending = ahead[0].ending
    if furthest[1] or ending.stack:
        message += f". {others} went on to step {furthest[0] + 1} and waited"
        message += f" in {ending.collective or 'a collective'}" if furthest[1] else ""
        message += f" at {words.position(Site(ending.stack))}" if ending.stack else ""
    else:
        message += f". {others} went on to step {furthest[0]}"
    if not was_killed and not first.main.facts.error:
        message += ". If it raised no error, it had fewer steps; for uneven data use DDP's `join()`"
    yield Finding("rank_stopped", words.capitalized(f"{message}."))


def _was_only_cut_off(rank: RankSummary) -> bool:
    """Whoever attached to a job leaves each rank at another moment, and so does a window."""
    longest_ns = max([guess.STUCK_NS, *rank.steps.duration])
    facts = rank.main.facts
    is_cut_off = rank.ending.is_cut_off or (facts.is_attached and facts.complete)
    return is_cut_off and rank.ending.idle_ns < 2 * longest_ns


def _below_its_cause(job: Job, late: Straggler) -> float:
    """Its cause, if that has a finding, is to come first."""
    causes = job.culprits[:1] if late.cause in ("gil", "pause") else []
    return min([late.late_ns, *(culprit.parts[0].cost_ns for culprit in causes)])


def late_ranks(job: Job) -> Iterator[Finding]:
    for stall in job.stalls[:3]:
        if stall.late_ns >= _STALL_SHARE * job.counted_ns or stall.late_ns >= guess.STUCK_NS:
            yield Finding("straggler", stall_sentence(job, stall), _below_its_cause(job, stall))
    stalled = {(stall.step, stall.rank) for stall in job.stalls}
    usual = [late for late in job.stragglers if (late.step, late.rank) not in stalled]
    for worst, steps, late_ns in lateness(usual)[:3]:
        others = len(set(worst.group) - {worst.rank})
        # A rank that is late on its CPU while its GPU works on keeps nobody waiting.
        if job.is_device_bound and worst.cause == "gil" and not job.is_contended:
            continue
        if late_ns >= max(_STRAGGLER_SHARE * job.counted_ns, _LEAST_LATE_NS):
            message = (
                f"Rank {worst.rank} came last in {words.counted(steps, 'step')}, by "
                f"{words.duration(late_ns)} in all ({words.percent(job.share_of_time(late_ns))} of "
                f"the job's time): {_CAUSE_WORDS[worst.cause]}. "
                f"With {words.counted(others, 'other rank')} waiting, that is "
                f"{words.duration(late_ns * others)} of idle ranks. "
                f"The worst was step {worst.step}, by {words.duration(worst.late_ns)}."
            )
            yield Finding(
                "straggler", message, _below_its_cause(job, worst._replace(late_ns=late_ns))
            )
    late = job.late_ending
    if late and late.late_ns >= max(_STRAGGLER_SHARE * job.counted_ns, _LATE_AT_THE_END_NS):
        message = (
            f"{'After the last step, rank' if job.steps else 'Rank'} {late.rank} kept the others "
            f"waiting in {words.brief(late.cause)} for {words.duration(late.late_ns)}."
        )
        yield Finding("straggler", message, late.late_ns)


def describe_clocks(fixes: dict[int | None, ClockFix]) -> Iterator[str]:
    if moved := [fix for fix in fixes.values() if fix.shift_ns]:
        shift = words.duration(max(abs(fix.shift_ns) for fix in moved))
        error = words.duration(max(fix.error_ns or 0 for fix in moved))
        yield (
            f"Clocks differed by up to {shift}. Aligned on collectives, the error left is {error}."
        )
    if adrift := [rank for rank, fix in fixes.items() if fix.error_ns is None and rank is not None]:
        yield f"No collectives matched for {words.ranks(adrift)}, so that clock is not aligned."
