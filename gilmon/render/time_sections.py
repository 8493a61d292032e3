"""The sections on where the time went: steps, blocks and pools."""

from msgspec.structs import astuple

from gilmon.analysis.findings import words
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.job.estimates import Range
from gilmon.analysis.job.results import Job, SlowStep, share_of_lives
from gilmon.analysis.summary import TimeSpent
from gilmon.render.cells import MINOR_SHARE, Cell, Section, waiting_place

_NOTABLE_SHARE = 0.1
TIME_COLUMNS = (">Running", ">GIL wait", ">Indirect", ">Run queue", ">Blocked")
_LIMITS = {
    "": "",
    "cores": " The cores allow no less.",
    "helper": " The threads that it waits for need that long for their own work.",
}


def steps_section(job: Job, top: int) -> Section | None:
    steps, estimates = job.steps, job.estimates
    if steps is None or estimates is None:
        return None
    text = [
        f"{words.counted(steps.count, 'step')}: p50 {duration(steps.duration_ns[0])}, p99 "
        f"{duration(steps.duration_ns[1])}. GIL wait: p50 {duration(steps.lost_ns[0])}, p99 "
        f"{duration(steps.lost_ns[1])}, {percent(steps.gil_share)} of step time"
        f"{' after step 0, which is start-up' if steps.first_steady else ''}."
    ]
    if job.is_contended:
        text.append(
            f"The mean step of {duration(estimates.step)} would take "
            f"{_range(estimates.without_top_holder)} with the top holder fixed, and "
            f"{_range(estimates.without_gil_wait)} with no GIL wait."
            f"{_LIMITS[estimates.without_top_holder.limit]}"
        )
    section = Section("Steps", text, ["", ">Duration", *TIME_COLUMNS, "Held up by"])
    section.rows.append([[("strong", "mean")], *_time(steps.mean), ""])
    for step in steps.worst[:top]:
        rank = [("faint", f"rank {step.rank}")] if job.is_distributed else []
        section.rows.append(
            [
                [("", f"step {step.number}"), *rank],
                *_time(step.time),
                _why_slow(step),
            ]
        )
    return section


def _range(estimate: Range) -> str:
    if estimate.cautious <= 1.1 * estimate.best:
        return f"about {duration(estimate.cautious)}"
    return f"{duration(estimate.best)} to {duration(estimate.cautious)}"


def _time(time: TimeSpent) -> list[str]:
    return list(map(duration, (time.total, *astuple(time))))


def _why_slow(step: SlowStep) -> Cell:
    """The largest part of its time that has a name."""
    time, reasons = step.time, []
    if step.holder and time.gil + time.indirect >= MINOR_SHARE * time.total:
        name = words.thread_in(step.holder.worker, step.holder.thread).removeprefix("the ")
        where = words.where(step.holder.site) or "unknown"
        reasons.append((time.gil + time.indirect, f"{name}: {where}"))
    if (place := step.blocked_at) and time.blocked >= _NOTABLE_SHARE * time.total:
        reasons.append((time.blocked, f"{words.line(place.stack)}, {words.awaited(place)}"))
    if step.gc_ns >= _NOTABLE_SHARE * time.total:
        reasons.append((step.gc_ns, f"{duration(step.gc_ns)} collecting garbage"))
    return [("", max(reasons)[1])] if reasons else []


def blocked_section(job: Job, top: int) -> Section:
    columns = [">Blocked", ">Indirect", "Thread", "Where", "Why"]
    section = Section("Where the victims were blocked", [], columns)
    for place in job.places[:top]:
        if (share := share_of_lives(job.victims, round(place.blocked_ns))) < MINOR_SHARE:
            break
        where = waiting_place(place.stack)
        figures = f"{duration(place.blocked_ns)} {percent(share):>4}", duration(place.indirect_ns)
        section.rows.append([*figures, place.thread, where, words.awaited(place)])
    return section


def pools_section(job: Job, top: int) -> Section:
    columns = ["Pool", ">Threads", ">Worth having", ">GIL busy", ">Held", "By stage"]
    section = Section("Thread pools", [], columns)
    pools = [(rank, pool) for rank in job.ranks for pool in rank.pools]
    for rank, pool in sorted(pools, key=lambda pair: -pair[1].held_ns)[:top]:
        if pool.held_ns < MINOR_SHARE * (rank.main.end - rank.main.start):
            break
        owner = [("faint", words.ranks([rank.rank]))] if job.is_distributed else []
        in_all = [("faint", f"{pool.threads:,} in all")] if pool.threads > pool.at_once else []
        limit = (
            "the GIL" if pool.limit == "gil" else words.counted(len(rank.main.facts.cpus), "core")
        )
        section.rows.append(
            [
                [("", pool.name), *owner],
                [("", f"{pool.at_once:,}"), *in_all],
                [("strong", f"{pool.useful_threads:,}"), ("faint", f"for {limit}")],
                percent(pool.gil_busy_share),
                duration(pool.held_ns),
                [("", f"{duration(held_ns)} {name}") for name, held_ns in pool.stages[:3]],
            ]
        )
    return section
