"""What `gilmon diff` says."""

from msgspec.structs import astuple

from gilmon.analysis.findings import words
from gilmon.analysis.findings.loops import has_frozen
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.findings.words import duration
from gilmon.analysis.job.diff import Comparison, HolderChange
from gilmon.analysis.job.job import MINOR_SHARE
from gilmon.render.cells import DEFAULT_TOP, Cell, Section, thread_cell, where_cell
from gilmon.render.time_sections import time_columns, wait_heading


def _change(before_ns: float, after_ns: float) -> list[Cell | str]:
    sign = "+" if after_ns > before_ns else ""
    return [
        duration(before_ns),
        duration(after_ns),
        [("strong", sign + duration(after_ns - before_ns))],
    ]


def _roles(change: HolderChange) -> Cell:
    """A line that held the GIL may now cause pauses."""
    culprits = filter(None, (change.before, change.after))
    roles = list(dict.fromkeys(culprit.site.pause or "GIL holder" for culprit in culprits))
    return [] if roles == ["GIL holder"] else [("faint", ", then ".join(roles))]


def _outcome(comparison: Comparison) -> str:
    word = comparison.outcome.replace("_", " the ").capitalize()
    before, after = (job.estimates for job in comparison.jobs)
    if not (before and after):
        return f"{word}."
    return (
        f"{word}: the mean step went from {duration(before.step)} to {duration(after.step)} "
        f"({comparison.growth:+.0f}%, give or take {comparison.noise:.0f})."
    )


def comparison_headline(comparison: Comparison) -> str:
    jobs = comparison.jobs
    was, now = (Terms(job).obstacle for job in jobs)
    old, new = map(duration, comparison.lost_ns)
    if was == now or not jobs[1].is_contended:
        sentence = f"The time lost to {was} went from {old} to {new} a {comparison.unit}"
    else:
        sentence = f"A {comparison.unit} went from losing {old} to {was}, to {new} to {now}"
    before, after = (job.estimates for job in jobs)
    sentence += "."
    if before and after and before.free_threaded and jobs[1].has_no_gil:
        sentence += f" The first trace foretold {duration(before.free_threaded.cautious)}."
    if any(job.indirect_ns >= MINOR_SHARE * job.held_up_ns > 0 for job in jobs):
        before_ns, after_ns = comparison.indirect_ns
        sentence += f" Indirect waits went from {duration(before_ns)} to {duration(after_ns)}."
    if any(job.is_sampled for job in jobs):
        sentence += (
            " Figures that were sampled from outside are estimates, and have no wait chains."
        )
    if any(map(has_frozen, jobs)):
        old, new = map(duration, comparison.frozen_ns)
        was, now = (
            duration(max((loop.longest_ns for _, loop in job.loops), default=0)) for job in jobs
        )
        sentence = (
            f"The event loop's freezes went from {old} to {new} a {comparison.unit}, and the "
            f"longest from {was} to {now}. {sentence}"
        )
    sentence = f"{_outcome(comparison)} {sentence}"
    windows = " against ".join(dict.fromkeys(job.window.lower() for job in jobs))
    return f"{words.heading(windows)}: {sentence}" if windows else sentence


def comparison_sections(comparison: Comparison) -> list[Section]:
    jobs = comparison.jobs
    wait_name = "GIL wait" if wait_heading(*jobs) == "GIL wait" else wait_heading(*jobs).lower()
    figures = [">Before", ">After", ">Change"]
    holders = Section(f"Time lost in a {comparison.unit}", [], [*figures, "Thread", "Where"])
    largest = max(comparison.lost_ns)
    for change in comparison.holders[: 2 * DEFAULT_TOP]:
        if max(change.before_ns, change.after_ns) >= MINOR_SHARE * largest:
            place = (
                thread_cell(jobs[1], change.culprit),
                where_cell(change.culprit.site) + _roles(change),
            )
            holders.rows.append([*_change(change.before_ns, change.after_ns), *place])
    steps = Section("Steps", [], ["", *figures])
    before, after = (job.steps for job in jobs)
    if before and after:
        steps.rows.append(["count", f"{before.count:,}", f"{after.count:,}", ""])
        for index, name in enumerate(("p50", "p99")):
            steps.rows.append(
                [f"duration, {name}", *_change(before.duration_ns[index], after.duration_ns[index])]
            )
            steps.rows.append(
                [f"{wait_name}, {name}", *_change(before.waited_ns[index], after.waited_ns[index])]
            )
        start_ups = [max(r.main.start_up_ns for r in j.ranks) for j in jobs]
        parts = zip(time_columns(*jobs), astuple(before.mean), astuple(after.mean), strict=False)
        for heading, old, new in parts:
            steps.rows.append([f"mean: {heading[1:]}", *_change(old, new)])
        if any(start_ups):
            steps.rows.append(["start-up, left out", *_change(*start_ups)])
    return [section for section in (holders, steps) if section.rows]
