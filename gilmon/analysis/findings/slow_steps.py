"""Why a step was far slower than usual, and where each rank was in it."""

from collections.abc import Iterator

from gilmon.activities import ENDLESS_STEP_NS
from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import words
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.job.steps import SlowStep, in_step
from gilmon.analysis.job.stragglers import Straggler
from gilmon.analysis.rows import grouped

_NOTABLE_SHARE = 0.1
# Slow steps are a finding if they add this share to the run, or if a monitor dumped for them.
_COSTLY_SHARE = 0.02
_REASONS_TOLD = 3
_STEPS_NAMED = 3


def reason_for(step: SlowStep) -> tuple[bool, str]:
    """Returns whether a holder is the largest part of its time that has a name, and that part."""
    time = step.time
    working = f" while working {words.task_of(step.ran_at)}" if step.ran_at else ""
    reasons = [
        (time.run_queue, False, f"waiting for a CPU{working}"),
        (step.gc_ns, bool(step.holder), "collecting garbage"),
    ]
    if step.holder:
        name = words.thread_in(step.holder.worker, step.holder.thread)
        site = step.holder.site
        is_collecting = site.is_collector and not site.is_import
        where = "garbage collection" if is_collecting else words.where(site) or "unknown"
        reasons.append((time.gil + time.indirect, True, f"held up by {name} ({where})"))
    if place := step.blocked_at:
        where = f"at {words.line(place.stack)}, {words.awaited(place)}"
        reasons.append((time.blocked + time.device, False, where))
    if step.ran_at:
        # A call that sleeps with the GIL held is seen as work too.
        working_ns = time.running - step.gc_ns + (not place) * time.blocked
        reasons.append((working_ns, False, f"working {words.task_of(step.ran_at)}"))
    spent_ns, is_a_holder, reason = max(reasons)
    return (is_a_holder, reason) if spent_ns >= _NOTABLE_SHARE * time.total else (False, "")


def stall_sentence(job: Job, stall: Straggler) -> str:
    others = words.ranks(rank for rank in stall.group if rank != stall.rank)
    ranks = [rank for rank in job.ranks if rank.rank == stall.rank]
    # It may have lost the time after its last collective of the step before.
    steps = [*in_step(ranks, stall.step), *in_step(ranks, stall.step - 1)]
    own = next((step for step in steps if step.time.total >= stall.late_ns), None)
    reason = f": it was {reason}" if own and (reason := reason_for(own)[1]) else ""
    return (
        f"Rank {stall.rank} kept {others} waiting for {words.duration(stall.late_ns)} in step "
        f"{stall.step}{reason}."
    )


def _slow(job: Job) -> list[SlowStep]:
    if job.steps is None:
        return []
    usual_ns = job.steps.duration_ns[0]
    least_ns = max(guess.SLOW_STEP * usual_ns, usual_ns + guess.SLOW_STEP_EXCESS_NS)
    if job.is_dump:
        least_ns = min(least_ns, max(job.steps.worst[0].time.total, 1.5 * usual_ns))
    told = {stall.step - back for stall in job.stalls for back in (0, 1)}
    return [s for s in job.steps.worst if s.time.total >= least_ns and s.number not in told]


def slow_steps(job: Job) -> Iterator[Finding]:
    """A holder that the report blames has its own finding."""
    steps = [step for step in _slow(job) if not (job.is_contended and reason_for(step)[0])]
    usual_ns = job.steps.duration_ns[0] if job.steps else 0
    for alike in grouped(steps, reason_for)[:_REASONS_TOLD]:
        excess_ns = sum(step.time.total - usual_ns for step in alike)
        if excess_ns < _COSTLY_SHARE * job.counted_ns and not job.is_dump:
            continue
        numbers = [str(number) for number in sorted(step.number for step in alike)]
        if len(numbers) > _STEPS_NAMED:
            numbers[_STEPS_NAMED:] = [f"{len(numbers) - _STEPS_NAMED} more"]
        which = f"Steps {', '.join(numbers[:-1])} and {numbers[-1]} took up to"
        message = (
            f"{which if len(alike) > 1 else f'Step {numbers[0]} took'} "
            f"{words.duration(alike[0].time.total)}, against a median of "
            f"{words.duration(usual_ns)}.{_whereabouts(job, alike[0].number)}"
        )
        yield Finding("slow_steps", message, excess_ns)
    yield from _unfinished(job, usual_ns)


def _whereabouts(job: Job, number: int) -> str:
    return _by_rank(job, [(s.rank, reason_for(s)[1]) for s in in_step(job.ranks, number)])


def _by_rank(job: Job, places: list[tuple[int | None, str]]) -> str:
    """Puts the fewest ranks first, since the others usually wait for those."""
    sentences = []
    for alike in sorted(grouped((p for p in places if p[1]), lambda p: p[1]), key=len):
        who = words.ranks(rank for rank, _ in alike) if job.is_distributed else "the trainer"
        sentences.append(f"{who} {'was' if len(alike) == 1 else 'were'} {alike[0][1]}.")
    return "".join(f" {words.capitalized(sentence)}" for sentence in sentences[:_REASONS_TOLD])


def _unfinished(job: Job, usual_ns: float) -> Iterator[Finding]:
    idle_ns = min(rank.ending.idle_ns for rank in job.ranks)
    if job.is_dump and job.steps and idle_ns >= max(guess.SLOW_STEP * usual_ns, ENDLESS_STEP_NS):
        number = max(max(rank.steps.number, default=-1) for rank in job.ranks)
        seen = ((rank.rank, rank.ending.seen_at) for rank in job.ranks)
        places = [(rank, f"at {words.position_of(stack)}") for rank, stack in seen if stack]
        message = f"No step had ended for {words.duration(idle_ns)} after step {number}."
        yield Finding("slow_steps", message + _by_rank(job, places), idle_ns)
