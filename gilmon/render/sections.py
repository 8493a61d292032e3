"""The sections of a report, and their order."""

from collections.abc import Iterator
from itertools import compress

from gilmon.analysis.findings import words
from gilmon.analysis.findings.experiments import in_words, why_there_are_none
from gilmon.analysis.findings.pauses import on_brief_locks
from gilmon.analysis.findings.ranks import describe_clocks
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.job.job import MINOR_SHARE, Job
from gilmon.analysis.job.stragglers import lateness
from gilmon.render.cells import (
    DEFAULT_TOP,
    Cell,
    Code,
    Section,
    thread_cell,
    waiting_place,
)
from gilmon.render.loop_sections import loops_section
from gilmon.render.thread_sections import holders_section, threads_section
from gilmon.render.time_sections import (
    blocked_section,
    left_out,
    pools_section,
    steps_section,
    wait_heading,
)

# Findings of these kinds say what the recording could not see, and come last.
_CALM_STEPS = 2
_SAMPLED_WAIT_NS = 1_000_000
_CAVEATS = (
    "profiler_budget",
    "profiler",
    "degraded",
    "unrecorded_workers",
    "skipped_file",
    "sampled",
)


def report_sections(job: Job, rows: int | None) -> list[Section]:
    """Unless a number of `rows` is asked for, a table has those that matter."""
    top = rows or DEFAULT_TOP
    advice = [finding for finding in job.findings if finding.kind not in _CAVEATS]
    notes = [finding for finding in job.findings if finding.kind in _CAVEATS]
    sections = [
        _experiments(job),
        loops_section(job, top),
        holders_section(job, rows) if job.is_contended else None,
        Section("Findings", findings=advice),
        steps_section(job, top if rows or job.is_contended else _CALM_STEPS),
        blocked_section(job, top),
        pools_section(job, top),
        _ranks(job, top),
        _gpu(job, top),
        _wait_sites(job, top) if job.is_contended or on_brief_locks(job) else None,
        _ops(job, top) if job.is_contended else None,
        threads_section(job, rows),
        Section("Notes", [] if job.steps else left_out(job), findings=notes),
    ]
    return [_without_empty_columns(s) for s in sections if s and (s.text or s.rows or s.findings)]


def _without_empty_columns(section: Section) -> Section:
    is_used = [any(row[index] for row in section.rows) for index in range(len(section.columns))]
    section.columns = list(compress(section.columns, is_used))
    section.rows = [list(compress(row, is_used)) for row in section.rows]
    return section


def _experiments(job: Job) -> Section:
    section = Section("Experiments", list(why_there_are_none(job)))
    for experiment in job.experiments:
        section.text.append(in_words(experiment))
        if experiment.has_gained and experiment.apply:
            section.text.append(Code(experiment.apply))
    return section


def _amplification(job: Job) -> Iterator[str]:
    estimates = job.estimates
    if estimates is None or not job.is_contended:
        return
    if job.stragglers:
        yield (
            f"The average rank waits {duration(estimates.own_wait)} a step {Terms(job).waits_how}, "
            f"and the job loses {duration(estimates.step - estimates.without_gil_wait.cautious)}, "
            "since all wait for the last."
        )
    if estimates.projection:
        costs = ", ".join(f"{duration(wait)} on {size:,}" for size, wait in estimates.projection)
        yield f"If each rank stalls like these, independently, a step loses {costs} ranks."


def _ranks(job: Job, top: int) -> Section | None:
    if not job.is_distributed:
        return None
    fixes = {rank.rank: fix for rank, fix in zip(job.ranks, job.clocks, strict=True)}
    text = [*_amplification(job), *describe_clocks(fixes)]
    if job.is_sampled:
        text.append("Sampling does not see collectives, so there is no telling which came last.")
    elif not job.stragglers:
        text.append("No step has collectives on two ranks, so there is no telling which came last.")
    section = Section(
        "Ranks", text, ["Came last", ">Steps", ">Late in all", ">Idle ranks", ">Worst", "Why"]
    )

    def cost(late_ns: float, group: tuple[int, ...] = ()) -> tuple[str, str]:
        share = percent(job.share_of_time(late_ns))
        return f"{duration(late_ns)} {share:>4}", duration(late_ns * ((len(group) or job.size) - 1))

    rows: list[tuple[float, list[Cell | str]]] = []
    for worst, steps, late_ns in lateness(job.stragglers):
        at_worst = f"{duration(worst.late_ns)} in step {worst.step}"
        rows.append(
            (
                late_ns,
                [
                    f"rank {worst.rank}",
                    f"{steps:,}",
                    *cost(late_ns, worst.group),
                    at_worst,
                    worst.cause,
                ],
            )
        )
    if (end := job.late_ending) and job.share_of_time(end.late_ns) >= MINOR_SHARE:
        why = f"{words.brief(end.cause)}, after any steps"
        rows.append((end.late_ns, [f"rank {end.rank}", "", *cost(end.late_ns), "", why]))
    section.rows = [row for _, row in sorted(rows, key=lambda pair: -pair[0])[:top]]
    return section


def _gpu(job: Job, top: int) -> Section | None:
    if job.gpu is None:
        return None
    gpu = job.gpu
    sentence = (
        f"The GPU was idle for {duration(gpu.idle_ns)} "
        f"({percent(gpu.idle_ns / max(gpu.span_ns, 1))}). "
        f"For {duration(gpu.during_wait_ns)} of that "
        f"({percent(gpu.during_wait_ns / max(gpu.idle_ns, 1))}), "
        f"the threads that give it work were {Terms(job).stalled}."
    )
    section = Section("GPU", [sentence], [">Idle", "Held by", "Where"])
    for index, idle_ns in gpu.by_holder[:top]:
        culprit = job.culprits[index]
        section.rows.append(
            [duration(idle_ns), thread_cell(job, culprit), words.where(culprit.site)]
        )
    return section


def _wait_sites(job: Job, top: int) -> Section:
    section = Section(
        "Where the victims waited",
        [],
        [
            ">Waited",
            ">Spinning",
            f">{Terms(job).count_of_waits}",
            "Thread",
            "Where",
            "After",
        ],
    )
    steps = job.steps_of_all_ranks
    for site in job.wait_sites[:top]:
        if job.share_of_wait(site.waited_ns) < MINOR_SHARE:
            break
        count: Cell = [("", f"{site.waits:,}")]
        count += (
            [("faint", f"{site.waits / steps:,.1f} a step")] if site.waits >= steps / 10 > 0 else []
        )
        where = waiting_place(site.stack, site.waited_ns < _SAMPLED_WAIT_NS * site.waits)
        name = words.thread_in(site.worker, site.thread).removeprefix("the ")
        section.rows.append(
            [
                duration(site.waited_ns),
                duration(site.spinning_ns) if site.spinning_ns else "",
                count,
                name,
                where,
                words.brief(site.after_op),
            ]
        )
    return section


def _ops(job: Job, top: int) -> Section:
    section = Section(
        "Ops and regions", [], ["Name", ">Calls", ">Work", f">{wait_heading(job)}", ">Share"]
    )
    for op in job.ops[:top]:
        if job.share_of_wait(op.wait_ns) >= MINOR_SHARE:
            name = words.brief(op.name) + (" (region)" if op.is_region else "")
            share = percent(op.wait_ns / (op.wait_ns + op.work_ns))
            section.rows.append(
                [name, f"{op.calls:,}", duration(op.work_ns), duration(op.wait_ns), share]
            )
    return section
