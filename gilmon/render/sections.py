"""The sections of a report, and their order."""

from collections.abc import Iterator

from gilmon.analysis.findings import words
from gilmon.analysis.findings.ranks import describe_clocks
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.job.breakdowns import lateness, ranked_roles
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.results import Job
from gilmon.model import Site
from gilmon.render.cells import (
    DEFAULT_TOP,
    MINOR_SHARE,
    Cell,
    Section,
    thread_cell,
    waiting_place,
    where_cell,
)
from gilmon.render.time_sections import blocked_section, pools_section, steps_section

# Findings of these kinds say what the recording could not see, and come last.
_CAVEATS = ("profiler_budget", "profiler", "degraded", "unrecorded_workers", "skipped_file")


def report_sections(job: Job, top: int) -> list[Section]:
    advice = [finding for finding in job.findings if finding.kind not in _CAVEATS]
    notes = [finding for finding in job.findings if finding.kind in _CAVEATS]
    sections = [
        _holders(job, top) if job.is_contended else None,
        Section("Findings", findings=advice),
        steps_section(job, top),
        blocked_section(job, top),
        pools_section(job, top),
        _ranks(job, top),
        _gpu(job, top),
        _wait_sites(job, top) if job.is_contended else None,
        _ops(job, top) if job.is_contended else None,
        _threads(job, top),
        Section("Notes", findings=notes),
    ]
    return [s for s in sections if s and (s.text or s.rows or s.findings)]


def _cause(site: Site) -> Cell:
    detail = f"generation {site.generation}" if site.cause == "gc" else site.syscall
    return [("", site.cause), *([("faint", detail)] if detail else [])]


def _chain(job: Job, culprit: Culprit) -> Cell:
    found = job.detour_of(culprit)
    if found is None or culprit.indirect_ns < MINOR_SHARE * culprit.cost_ns:
        return []
    detour, place = found
    names = [*words.chain(detour.chain), f"{place.thread} at {words.line(place.stack)}"]
    inferred = " (inferred)" * detour.is_inferred
    return [("", f"{duration(culprit.indirect_ns)} through {' > '.join(names)}{inferred}")]


def _holders(job: Job, top: int) -> Section:
    section = Section(
        "Who held the GIL", [], [">Wait caused", "Thread", "Where", "Cause", ">Longest"]
    )
    shown = job.culprits[:top]
    if top == DEFAULT_TOP:
        shown = [c for c in shown if job.share_of_wait(c.cost_ns) >= MINOR_SHARE] or shown
    for culprit in shown:
        site = culprit.holder.site
        share = percent(job.share_of_wait(culprit.cost_ns))
        section.rows.append(
            [
                [("strong", f"{duration(culprit.cost_ns)} {share:>4}")],
                thread_cell(job, culprit),
                where_cell(site) + _chain(job, culprit),
                _cause(site),
                [
                    ("", duration(culprit.max_hold_ns)),
                    ("faint", words.counted(culprit.holds, "hold")),
                ],
            ]
        )
    rest = job.culprits[len(shown) :]
    for label, caused_ns in (
        (words.counted(len(rest), "other place"), sum(culprit.cost_ns for culprit in rest)),
        (
            "hand-off: free, but the waiter was not yet awake",
            max(job.lost_ns - sum(culprit.cost_ns for culprit in job.culprits), 0),
        ),
    ):
        if caused_ns >= 1:
            figure = f"{duration(caused_ns)} {percent(job.share_of_wait(caused_ns)):>4}"
            section.rows.append([[("faint", figure)], "", [("faint", label)], "", ""])
    return section


def _amplification(job: Job) -> Iterator[str]:
    estimates = job.estimates
    if estimates is None or not job.is_contended:
        return
    if job.stragglers:
        yield (
            f"The average rank waits {duration(estimates.own_wait)} a step for the GIL, and the "
            f"job loses {duration(estimates.step - estimates.without_gil_wait.cautious)}, since "
            "all wait for the last."
        )
    if estimates.projection:
        costs = ", ".join(f"{duration(wait)} on {size:,}" for size, wait in estimates.projection)
        yield f"If each rank stalls like these, independently, a step loses {costs} ranks."


def _ranks(job: Job, top: int) -> Section | None:
    if not job.is_distributed:
        return None
    fixes = {rank.rank: fix for rank, fix in zip(job.ranks, job.clocks, strict=True)}
    text = [*_amplification(job), *describe_clocks(fixes)]
    if not job.stragglers:
        text.append("No step has collectives on two ranks, so there is no telling which came last.")
    section = Section("Ranks", text, ["Came last", ">Steps", ">Late in all", ">Worst", "Why"])
    for late in lateness(job.stragglers)[:top]:
        worst = late.worst
        figures = f"{late.steps:,}", duration(late.late_ns)
        at_worst = f"{duration(worst.late_ns)} in step {worst.step}"
        section.rows.append([f"rank {worst.rank}", *figures, at_worst, worst.cause])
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
        "the thread that launched its next kernel was waiting for the GIL."
    )
    section = Section("GPU", [sentence], [">Idle", "Held by", "Where"])
    for culprit, idle_ns in gpu.by_culprit[:top]:
        section.rows.append(
            [duration(idle_ns), thread_cell(job, culprit), words.where(culprit.holder.site)]
        )
    return section


def _wait_sites(job: Job, top: int) -> Section:
    section = Section(
        "Where the victims waited", [], [">Waited", ">Reacquires", "Thread", "Where", "After"]
    )
    steps = job.steps_of_all_ranks
    for site in job.wait_sites[:top]:
        if job.share_of_wait(site.waited_ns) < MINOR_SHARE:
            break
        count: Cell = [("", f"{site.waits:,}")]
        count += (
            [("faint", f"{site.waits / steps:,.1f} a step")] if site.waits >= steps / 10 > 0 else []
        )
        where = waiting_place(site.stack)
        section.rows.append([duration(site.waited_ns), count, site.thread, where, site.after_op])
    return section


def _ops(job: Job, top: int) -> Section:
    section = Section("Ops and regions", [], ["Name", ">Calls", ">Work", ">GIL wait", ">Share"])
    for op in job.ops[:top]:
        if job.share_of_wait(op.wait_ns) >= MINOR_SHARE:
            name = f"{op.name} (region)" if op.is_region else op.name
            share = percent(op.wait_ns / (op.wait_ns + op.work_ns))
            section.rows.append(
                [name, f"{op.calls:,}", duration(op.work_ns), duration(op.wait_ns), share]
            )
    return section


def _threads(job: Job, top: int) -> Section:
    columns = ["Thread", ">Held", ">Waited", ">Longest wait", ">Acquisitions", ">Run queue"]
    section = Section("Threads", [], columns)
    roles = ranked_roles(job)
    for role in roles[: 4 * top]:
        thread, rank = role.total, words.ranks([role.rank]) if job.is_distributed else ""
        name = ": ".join(filter(None, (rank, role.worker, thread.name)))
        name += f", {role.count:,} threads" * (role.count > 1)
        times = map(duration, (thread.held_ns, thread.waited_ns, thread.max_wait_ns))
        label: Cell = [("strong", f"{name} (victim)")] if thread.is_victim else [("", name)]
        section.rows.append(
            [label, *times, f"{thread.acquisitions:,}", duration(thread.run_queue_ns)]
        )
    if rest := roles[4 * top :]:
        held, count = duration(sum(r.total.held_ns for r in rest)), sum(r.count for r in rest)
        section.rows.append([[("faint", f"{count:,} more")], [("faint", held)], "", "", "", ""])
    return section
