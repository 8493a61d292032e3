"""Chooses the parts of a report that bear on its answer, so that it fits one screen."""

from collections.abc import Callable

from gilmon.analysis.findings import words
from gilmon.analysis.findings.experiments import in_words, why_there_are_none
from gilmon.analysis.findings.headline import headline
from gilmon.analysis.findings.loops import has_frozen
from gilmon.analysis.job.job import Finding, Job
from gilmon.render.cells import Code, Section
from gilmon.render.loop_sections import loops_section
from gilmon.render.thread_sections import holders_section
from gilmon.render.time_sections import gain_sentence

_MOST_LINES = 40
_MOST_LINES_IF_CALM = 12
_MOST_ROWS = 3
_LEAST_SHARE = 0.05
# These say that the answer may be incomplete, so they come straight after the first advice.
_ON_TRUST = (
    "incomplete",
    "dropped_events",
    "mixed_runs",
    "skipped_file",
    "sampled",
    "degraded",
    "unrecorded_workers",
)
_ON_THE_RECORDER = ("profiler", "profiler_budget")


def brief_sections(job: Job, lines_of: Callable[[list[Section]], int]) -> list[Section]:
    """`lines_of` measures a report that has these sections."""
    opening = headline(job)
    findings = [f for f in job.findings if f.kind not in _ON_THE_RECORDER]
    findings = [finding for finding in findings if finding.message not in opening]
    advice = [finding for finding in findings if finding.kind not in _ON_TRUST]
    findings = [*advice[:1], *(f for f in findings if f.kind in _ON_TRUST), *advice[1:]]
    tried, table = _experiments(job), _causes(job)
    rows, table.rows = table.rows[:_MOST_ROWS], []
    told = Section("Findings")
    gain = Section("What a fix gains", list(filter(None, [gain_sentence(job)])))
    limit = _MOST_LINES if rows or advice or tried.text else _MOST_LINES_IF_CALM

    def sections() -> list[Section]:
        filled = (s for s in (tried, table, told, gain) if s.text or s.rows or s.findings)
        return [*filled, _way_to_the_rest(findings[len(told.findings) :])]

    # Rows and findings take turns, the costliest first, for as long as they fit.
    for index in range(max(len(rows), len(findings))):
        if index == len(told.findings) < len(findings):
            told.findings.append(findings[index])
            if index and lines_of(sections()) > limit:
                told.findings.pop()
        if index == len(table.rows) < len(rows):
            table.rows.append(rows[index])
            if lines_of(sections()) > limit:
                table.rows.pop()
    return sections()


def _causes(job: Job) -> Section:
    """A frozen loop's table has the GIL's holders too."""
    if has_frozen(job):
        section = loops_section(job, 0)
        section.text = []
    elif job.is_contended:
        section = holders_section(job, _MOST_ROWS)
        minor = [job.share_of_wait(c.cost_ns) < _LEAST_SHARE for c in job.culprits[:_MOST_ROWS]]
        # The rows for all the rest and for hand-off come last.
        section.rows = section.rows[: len(minor)]
        while len(section.rows) > 1 and minor.pop():
            section.rows.pop()
    else:
        section = Section("")
    return section


def _experiments(job: Job) -> Section:
    """It has the best trial, and the best that has lines to paste."""
    gained = [experiment for experiment in job.experiments if experiment.has_gained]
    to_paste = next((experiment for experiment in gained if experiment.apply), None)
    section = Section("Experiments", list(why_there_are_none(job)))
    for experiment in gained or job.experiments[:_MOST_ROWS]:
        if not gained or experiment is gained[0] or experiment is to_paste:
            section.text.append(in_words(experiment))
        if experiment is to_paste:
            section.text.append(Code(experiment.apply))
    return section


def _way_to_the_rest(left_out: list[Finding]) -> Section:
    rest = f"{words.counted(len(left_out), 'more finding')} and " if left_out else ""
    return Section("", [f"For {rest}all the details, use `--all`, or `.in_full()` in Python."])
