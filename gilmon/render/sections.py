"""A report as headed tables of text, which the terminal and the HTML page each draw in their
way."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import astuple

from gilmon.analysis.findings import words
from gilmon.analysis.findings.ranks import describe_clocks
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.job.breakdowns import lateness, ranked_roles
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.diff import Comparison
from gilmon.analysis.job.estimates import Range
from gilmon.analysis.job.results import Finding, Job, SlowStep, share_of_lives
from gilmon.analysis.roles import common_name
from gilmon.analysis.summary import TimeSpent
from gilmon.model import Frame, Site, user_frame

DEFAULT_TOP = 5
_MINOR_SHARE, _NOTABLE_SHARE = 0.01, 0.1
_TIME_COLUMNS = (">Running", ">GIL wait", ">Indirect", ">Run queue", ">Blocked")
_LIMITS = {
    "": "",
    "cores": " The cores allow no less.",
    "helper": " The threads that it waits for need that long for their own work.",
}
# Findings of these kinds say what the recording could not see, and come last.
_CAVEATS = ("profiler_budget", "profiler", "degraded", "unrecorded_workers", "skipped_file")

# Lines of (style, text). The styles are "", "strong", "code" and "faint".
Cell = list[tuple[str, str]]


@dataclass
class Section:
    title: str
    # Sentences before the table. Code in them is between backticks.
    text: list[str] = field(default_factory=list)
    # A heading that starts with ">" marks a column of figures.
    columns: list[str] = field(default_factory=list)
    rows: list[list[Cell | str]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def report_sections(job: Job, top: int) -> list[Section]:
    advice = [finding for finding in job.findings if finding.kind not in _CAVEATS]
    notes = [finding for finding in job.findings if finding.kind in _CAVEATS]
    sections = [
        _holders(job, top) if job.is_contended else None,
        Section("Findings", findings=advice),
        _steps(job, top),
        _blocked(job, top),
        _pools(job, top),
        _ranks(job, top),
        _gpu(job, top),
        _wait_sites(job, top) if job.is_contended else None,
        _ops(job, top) if job.is_contended else None,
        _threads(job, top),
        Section("Notes", findings=notes),
    ]
    return [s for s in sections if s and (s.text or s.rows or s.findings)]


def _line(frame: Frame) -> str:
    return f"{frame.place} in {frame.function}"


def _where(site: Site) -> Cell:
    lines: Cell = []
    own = user_frame(site.stack)
    if own:
        lines += [("strong", _line(own)), ("code", own.source)]
    if site.stack and site.stack[0] != own:
        lines.append(("" if own else "strong", _line(site.stack[0])))
        lines.append(("code", "" if own else site.stack[0].source))
    lines.append(("faint", words.native_chain(site)))
    return [line for line in lines if line[1]] or [("faint", "no sample")]


def _cause(site: Site) -> Cell:
    detail = f"generation {site.generation}" if site.cause == "gc" else site.syscall
    return [("", site.cause), *([("faint", detail)] if detail else [])]


def _thread(job: Job, culprit: Culprit) -> Cell:
    ranks = [("faint", words.ranks(culprit.ranks, 3))] if job.is_distributed else []
    holder = culprit.holder
    count = [("faint", words.counted(holder.threads, "thread"))] if holder.threads > 1 else []
    worker = [("faint", common_name(culprit.workers))] if culprit.workers else []
    return [("", words.thread(holder.thread).removeprefix("the ")), *count, *worker, *ranks]


def _chain(job: Job, culprit: Culprit) -> Cell:
    found = job.detour_of(culprit)
    if found is None or culprit.indirect_ns < _MINOR_SHARE * culprit.cost_ns:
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
        shown = [c for c in shown if job.share_of_wait(c.cost_ns) >= _MINOR_SHARE] or shown
    for culprit in shown:
        site = culprit.holder.site
        share = percent(job.share_of_wait(culprit.cost_ns))
        section.rows.append(
            [
                [("strong", f"{duration(culprit.cost_ns)} {share:>4}")],
                _thread(job, culprit),
                _where(site) + _chain(job, culprit),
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


def _steps(job: Job, top: int) -> Section | None:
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
    section = Section("Steps", text, ["", ">Duration", *_TIME_COLUMNS, "Held up by"])
    section.rows.append([[("strong", "mean")], *_time(steps.mean), ""])
    for step in steps.worst[:top]:
        rank = [("faint", f"rank {step.rank}")] if job.is_distributed else []
        section.rows.append(
            [
                [("", f"step\N{NO-BREAK SPACE}{step.number}"), *rank],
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
    if step.holder and time.gil + time.indirect >= _MINOR_SHARE * time.total:
        name = words.thread_in(step.holder.worker, step.holder.thread).removeprefix("the ")
        where = words.where(step.holder.site) or "unknown"
        reasons.append((time.gil + time.indirect, f"{name}: {where}"))
    if (place := step.blocked_at) and time.blocked >= _NOTABLE_SHARE * time.total:
        reasons.append((time.blocked, f"{words.line(place.stack)}, {words.awaited(place)}"))
    if step.gc_ns >= _NOTABLE_SHARE * time.total:
        reasons.append((step.gc_ns, f"{duration(step.gc_ns)} collecting garbage"))
    return [("", max(reasons)[1])] if reasons else []


def _blocked(job: Job, top: int) -> Section:
    columns = [">Blocked", ">Indirect", "Thread", "Where", "Why"]
    section = Section("Where the victims were blocked", [], columns)
    for place in job.places[:top]:
        if (share := share_of_lives(job.victims, round(place.blocked_ns))) < _MINOR_SHARE:
            break
        where = _where(Site(place.stack))[:2] if place.stack else [("faint", "too brief to sample")]
        figures = f"{duration(place.blocked_ns)} {percent(share):>4}", duration(place.indirect_ns)
        section.rows.append([*figures, place.thread, where, words.awaited(place)])
    return section


def _pools(job: Job, top: int) -> Section:
    columns = ["Pool", ">Threads", ">Worth having", ">GIL busy", ">Held", "By stage"]
    section = Section("Thread pools", [], columns)
    pools = [(rank, pool) for rank in job.ranks for pool in rank.pools]
    for rank, pool in sorted(pools, key=lambda pair: -pair[1].held_ns)[:top]:
        if pool.held_ns < _MINOR_SHARE * (rank.main.end - rank.main.start):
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
            [duration(idle_ns), _thread(job, culprit), words.where(culprit.holder.site)]
        )
    return section


def _wait_sites(job: Job, top: int) -> Section:
    section = Section(
        "Where the victims waited", [], [">Waited", ">Reacquires", "Thread", "Where", "After"]
    )
    steps = job.steps_of_all_ranks
    for site in job.wait_sites[:top]:
        if job.share_of_wait(site.waited_ns) < _MINOR_SHARE:
            break
        count: Cell = [("", f"{site.waits:,}")]
        count += (
            [("faint", f"{site.waits / steps:,.1f} a step")] if site.waits >= steps / 10 > 0 else []
        )
        where = _where(Site(site.stack))[:2] if site.stack else [("faint", "too brief to sample")]
        section.rows.append([duration(site.waited_ns), count, site.thread, where, site.after_op])
    return section


def _ops(job: Job, top: int) -> Section:
    section = Section("Ops and regions", [], ["Name", ">Calls", ">Work", ">GIL wait", ">Share"])
    for op in job.ops[:top]:
        if job.share_of_wait(op.wait_ns) >= _MINOR_SHARE:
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


def _change(before_ns: float, after_ns: float) -> list[Cell | str]:
    sign = "+" if after_ns > before_ns else ""
    return [
        duration(before_ns),
        duration(after_ns),
        [("strong", sign + duration(after_ns - before_ns))],
    ]


def comparison_headline(comparison: Comparison) -> str:
    sentence = (
        f"GIL wait went from {duration(comparison.before_wait_ns)} to "
        f"{duration(comparison.after_wait_ns)} a {comparison.unit}"
    )
    before, after = comparison.before.estimates, comparison.after.estimates
    if before and after:
        sentence += f", and the mean step from {duration(before.step)} to {duration(after.step)}"
    return f"{sentence}."


def comparison_sections(comparison: Comparison) -> list[Section]:
    figures = [">Before", ">After", ">Change"]
    holders = Section(f"Wait caused in a {comparison.unit}", [], [*figures, "Thread", "Where"])
    largest = max(comparison.before_wait_ns, comparison.after_wait_ns)
    for change in comparison.holders[: 2 * DEFAULT_TOP]:
        if max(change.before_ns, change.after_ns) >= _MINOR_SHARE * largest:
            place = _thread(comparison.after, change.culprit), _where(change.culprit.holder.site)
            holders.rows.append([*_change(change.before_ns, change.after_ns), *place])
    steps = Section("Steps", [], ["", *figures])
    before, after = comparison.before.steps, comparison.after.steps
    if before and after:
        steps.rows.append(["count", f"{before.count:,}", f"{after.count:,}", ""])
        for index, name in enumerate(("p50", "p99")):
            steps.rows.append(
                [f"duration, {name}", *_change(before.duration_ns[index], after.duration_ns[index])]
            )
            steps.rows.append(
                [f"GIL wait, {name}", *_change(before.lost_ns[index], after.lost_ns[index])]
            )
        parts = zip(_TIME_COLUMNS, astuple(before.mean), astuple(after.mean), strict=True)
        for heading, old, new in parts:
            steps.rows.append([f"mean: {heading[1:]}", *_change(old, new)])
    return [section for section in (holders, steps) if section.rows]
