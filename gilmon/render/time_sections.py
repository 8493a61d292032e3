"""The sections on where the time went: steps, blocks and pools."""

from msgspec.structs import astuple

from gilmon.analysis.findings import words
from gilmon.analysis.findings.headline import step_shares
from gilmon.analysis.findings.slow_steps import reason_for
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.job.job import MINOR_SHARE, Job
from gilmon.analysis.job.steps import Estimates
from gilmon.analysis.summary import TimeSpent
from gilmon.analysis.what_if import Step
from gilmon.render.cells import Cell, Section, waiting_place

_NOTABLE_SHARE = 0.1
_BLOCKED_SHARE = 0.05
_OWN_WORK_SAID_NS = 1_000_000
_STALLED_SHARE = 0.5
_COLD = " It may take less, since work that is interrupted this much also runs more slowly."
_LIMITS = {
    "": "",
    "cores": " The cores allow no less, unless the fix does away with that work.",
    "tick": " The ticks that it keeps to allow no less.",
    "calm": " The steps without a wait take as long.",
    "device": " The GPU's work allows no less.",
    "ranks": "",
    "supplier": " The work of the threads that it waits for allows no less.",
}


def wait_heading(*jobs: Job) -> str:
    headings = {Terms(job).heading for job in jobs}
    return headings.pop() if len(headings) == 1 else "Waiting"


def time_columns(*jobs: Job) -> list[str]:
    """Returns the headings for the parts of a `TimeSpent`. A job with no GPU lacks the last."""
    device = [">GPU wait"] * any(job.time.device for job in jobs)
    return [">Running", f">{wait_heading(*jobs)}", ">Indirect", ">Run queue", ">Blocked", *device]


def gain_sentence(job: Job) -> str:
    steps, estimates = job.steps, job.estimates
    if steps is None or estimates is None or not job.is_contended:
        return ""
    is_stalled = (
        not estimates.measured and steps.waited_ns[0] >= _STALLED_SHARE * steps.duration_ns[0]
    )
    fixed = f"the top {Terms(job).culprit}"
    if (first := estimates.top) and first.cost_ns < (1 - MINOR_SHARE) * first.fix_ns:
        fixed = words.fixed(first)
    fixed += " fixed"
    if estimates.measured:
        fixed = f"{words.thread(estimates.measured.thread)} in another process, as measured"
    return (
        f"The mean step of {duration(estimates.step)} would take "
        f"{_range(estimates.without_top_holder)} with {fixed}, and "
        f"{_range(estimates.without_gil_wait)} with no {Terms(job).waiting}."
        f"{_LIMITS[estimates.without_top_holder.limit] or _COLD * is_stalled}"
    )


def steps_section(job: Job, top: int) -> Section | None:
    steps = job.steps
    estimates = job.estimates
    if steps is None or estimates is None:
        return None
    text = [
        f"{words.counted(steps.count, 'step')}: p50 {duration(steps.duration_ns[0])}, p99 "
        f"{duration(steps.duration_ns[1])}. {wait_heading(job)}: "
        f"p50 {duration(steps.waited_ns[0])}, p99 {duration(steps.waited_ns[1])}."
    ]
    text += filter(None, [gain_sentence(job)])
    text += _free_threaded(job, estimates)
    if profiled := max(rank.steps.profiled for rank in job.ranks):
        text.append(
            f"torch.profiler recorded {words.counted(profiled, 'step')}, which makes "
            f"{'it' if profiled == 1 else 'them'} longer than in a plain run. The estimates leave "
            "that out."
        )
    section = Section(
        "Steps", text + left_out(job), ["", ">Duration", *time_columns(job), "Held up by"]
    )
    shares = [("", f"{percent(share)} {what}") for what, share in step_shares(job)]
    section.rows.append([[("strong", "mean")], *_time(job, steps.mean), shares])
    for step in steps.worst[:top]:
        rank = [("faint", f"rank {step.rank}")] if job.is_distributed else []
        section.rows.append(
            [
                [("", f"step {step.number}"), *rank],
                *_time(job, step.time),
                reason_for(step)[1].removeprefix("held up by "),
            ]
        )
    if job.command and steps.worst and steps.count > 1:
        number = steps.worst[0].number
        section.footnotes.append(
            f"For the slowest step alone: `{job.command} --steps {number}:{number + 1}`"
        )
    return section


def _free_threaded(job: Job, estimates: Estimates) -> list[str]:
    """Only where the GIL costs something is there anything to gain."""
    if estimates.free_threaded is None or job.has_no_gil or not job.is_contended:
        return []
    where = "With the GIL left off" if _is_free_threaded_build(job) else "On free-threaded Python"
    sentence = f"{where} it would take {_range(estimates.free_threaded)}, as a rough guess."
    if estimates.lasting_share >= _NOTABLE_SHARE:
        sentence += (
            f" {percent(estimates.lasting_share)} of the wait would stay, since collections and "
            "forks stop every thread there, and first wait for any long native call."
        )
    if estimates.free_threaded.limit == "cores":
        sentence += " The threads would then compete for the cores."
    return [sentence]


def _is_free_threaded_build(job: Job) -> bool:
    return any(rank.main.facts.gil_disabled or rank.main.facts.gil_import for rank in job.ranks)


def _range(estimate: Step) -> str:
    if estimate.cautious <= 1.1 * estimate.best:
        return f"about {duration(estimate.cautious)}"
    return f"{duration(estimate.best)} to {duration(estimate.cautious)}"


def _time(job: Job, time: TimeSpent) -> list[str]:
    return list(map(duration, (time.total, *astuple(time)[: len(time_columns(job))])))


def left_out(job: Job) -> list[str]:
    """Says what no figure of the report counts, on the rank where it is longest."""
    sentences = []
    if start_ups := [(r.main.start_up_ns, r.start_up) for r in job.ranks if r.start_up]:
        spent_ns = max(ns for ns, _ in start_ups)
        lost_ns = max(s.lost_ns for _, s in start_ups)
        count = max(len(start_up.steps) for _, start_up in start_ups)
        with_first = (
            f", with the first {f'{count} steps' if count > 1 else 'step'}" if count else ""
        )
        is_notable = lost_ns >= MINOR_SHARE * spent_ns or any(s.is_contended for _, s in start_ups)
        waited = (
            f" ({duration(lost_ns)} of {'waiting' if _is_free_threaded_build(job) else 'GIL wait'})"
            if is_notable
            else ""
        )
        sentences.append(
            f"Start-up took {duration(spent_ns)}{waited}{with_first}, and is left out."
        )
        if froze_ns := max(start_up.longest_freeze_ns for _, start_up in start_ups):
            sentences.append(
                f"Before it listened, the event loop froze for up to {duration(froze_ns)}. To "
                "count that too, add `--between 0:`."
            )
    if trials_ns := max(rank.main.trials_ns for rank in job.ranks):
        sentences.append(f"The steps under trial took {duration(trials_ns)}, and are left out.")
    if (own_ns := max(rank.main.own_work_ns for rank in job.ranks)) >= _OWN_WORK_SAID_NS:
        others = ", as is each rank's wait for another's" if job.is_distributed else ""
        sentences.append(
            f"gilmon's own work, with starting and stopping torch.profiler, took "
            f"{duration(own_ns)} and is left out{others}."
            if any(rank.steps.profiled or rank.ops for rank in job.ranks)
            else f"gilmon's own work took {duration(own_ns)}, and is left out."
        )
    return sentences


def blocked_section(job: Job, top: int) -> Section:
    columns = [">Blocked", ">Indirect", "Thread", "Where", "Why"]
    section = Section("Where the victims were blocked", [], columns)
    for place in job.places:
        share = place.share
        # Without steps every idle thread is a victim, and where it rests is beside the point.
        is_idle = job.steps is None and (job.is_contended or bool(job.loops))
        is_detour = job.is_contended and job.share_of_wait(place.indirect_ns) >= MINOR_SHARE
        if is_detour or (share >= _BLOCKED_SHARE and not is_idle):
            blocked: Cell = [("", f"{duration(place.blocked_ns)} {percent(share):>4}")]
            if job.is_distributed:
                blocked = [("", duration(place.blocked_ns))]
                blocked.append(("faint", f"{percent(share)} on {words.ranks([place.rank])}"))
            indirect = duration(place.indirect_ns) if place.indirect_ns >= 1 else ""
            name = words.thread_in(place.worker, place.thread).removeprefix("the ")
            section.rows.append(
                [blocked, indirect, name, waiting_place(place.stack), words.awaited(place)]
            )
    del section.rows[top:]
    return section


def pools_section(job: Job, top: int) -> Section:
    columns = ["Pool", ">Threads", ">Worth having", ">GIL busy", ">Held", "By stage"]
    section = Section("Thread pools", [], columns)
    for ranks in job.pools[:top]:
        rank, pool = ranks[0]
        owner = (
            f"{words.ranks([rank.rank])}, of {len(ranks):,}"
            if len(ranks) > 1
            else words.ranks([rank.rank])
        )
        in_all = [("faint", f"{pool.threads:,} in all")] if pool.threads > pool.at_once else []
        cores = words.cores(rank.main.facts, "core")
        limit = {"gil": "the GIL", "trainer": "the trainer", "cores": cores}[pool.limit]
        stages = [(name, ns) for name, ns in pool.stages[:3] if ns >= MINOR_SHARE * pool.held_ns]
        section.rows.append(
            [
                [("", words.brief(pool.name)), *([("faint", owner)] if job.is_distributed else [])],
                [("", f"{pool.at_once:,}"), *in_all],
                [("strong", f"{pool.useful_threads:,}"), ("faint", f"for {limit}")],
                percent(pool.gil_busy_share),
                duration(pool.held_ns),
                [("", f"{duration(held_ns)} {words.brief(name)}") for name, held_ns in stages],
            ]
        )
    return section
