"""What `gilmon diff` says."""

from msgspec.structs import astuple

from gilmon.analysis.findings.words import duration
from gilmon.analysis.job.diff import Comparison
from gilmon.analysis.job.results import MINOR_SHARE
from gilmon.render.cells import DEFAULT_TOP, Cell, Section, thread_cell, where_cell
from gilmon.render.time_sections import TIME_COLUMNS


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
    sentence += "."
    jobs = comparison.before, comparison.after
    if any(job.indirect_ns >= MINOR_SHARE * job.lost_ns > 0 for job in jobs):
        before_ns, after_ns = comparison.indirect_ns
        sentence += f" The indirect part went from {duration(before_ns)} to {duration(after_ns)}."
    if any(job.is_sampled for job in jobs):
        sentence += (
            " Figures that were sampled from outside are estimates, and have no wait chains."
        )
    return sentence


def comparison_sections(comparison: Comparison) -> list[Section]:
    figures = [">Before", ">After", ">Change"]
    holders = Section(f"Wait caused in a {comparison.unit}", [], [*figures, "Thread", "Where"])
    largest = max(comparison.before_wait_ns, comparison.after_wait_ns)
    for change in comparison.holders[: 2 * DEFAULT_TOP]:
        if max(change.before_ns, change.after_ns) >= MINOR_SHARE * largest:
            place = (
                thread_cell(comparison.after, change.culprit),
                where_cell(change.culprit.site),
            )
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
        start_ups = [
            max(r.main.start_up_ns for r in j.ranks) for j in (comparison.before, comparison.after)
        ]
        parts = zip(TIME_COLUMNS, astuple(before.mean), astuple(after.mean), strict=True)
        for heading, old, new in parts:
            steps.rows.append([f"mean: {heading[1:]}", *_change(old, new)])
        if any(start_ups):
            steps.rows.append(["start-up, left out", *_change(*start_ups)])
    return [section for section in (holders, steps) if section.rows]
