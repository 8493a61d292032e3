"""Headed tables of text, which the terminal and the HTML page each draw in their way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gilmon.analysis.findings import words
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.job.thread_roles import Role
from gilmon.analysis.roles import common_name
from gilmon.sites import Frame, Site, framework_call, library_frames

DEFAULT_TOP = 5
Row = TypeVar("Row", Culprit, Role)

# Lines of (style, text). The styles are "", "strong", "code" and "faint".
Cell = list[tuple[str, str]]


class Code(str):
    """Lines for the reader to paste, which are therefore never indented."""


@dataclass
class Section:
    title: str
    # Sentences before the table. Code in them is between backticks.
    text: list[str] = field(default_factory=list)
    # A heading that starts with ">" marks a column of figures.
    columns: list[str] = field(default_factory=list)
    rows: list[list[Cell | str]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Sentences after the table.
    footnotes: list[str] = field(default_factory=list)


def _line(frame: Frame) -> str:
    return f"{words.place(frame)} in {words.brief(frame.function)}{_owner(frame)}"


def _owner(frame: Frame) -> str:
    return f" ({words.brief(frame.package)})" if frame.package else ""


def where_cell(site: Site) -> Cell:
    own = site.own_frame
    inner = library_frames(site.stack)
    if site.is_collector and not site.is_import:
        example = [("faint", f"for example at {words.line(site.stack)}")] if site.stack else []
        return [("strong", "garbage collection"), *example]
    lines: Cell = []
    if own:
        lines += [("strong", _line(own)), ("code", own.source)]
        if site.is_import:
            lines.append(("", words.doing(site)))
        elif inner and site.cause == "python":  # No one line inside it stands for the rest.
            name = words.brief(inner[-1].function)
            file = words.brief(inner[-1].file_name)
            lines.append(("", f"{name} in {file}{_owner(inner[-1])}"))
        elif inner:
            lines.append(("", _line(inner[0])))
    elif site.stack:
        lines += [("strong", words.library_loop(site)), ("", _line(inner[0]))]
        lines.append(("code", inner[0].source))
    lines.append(("faint", words.native_chain(site)))
    if outer := framework_call(site.stack):
        lines.append(("faint", f"under {words.place(outer)}"))
    return [line for line in lines if line[1]] or [("faint", "no sample")]


def thread_cell(job: Job, culprit: Culprit) -> Cell:
    ranks = [("faint", words.ranks(culprit.ranks, 3))] if job.is_distributed else []
    holder = culprit.holder
    count = [("faint", words.counted(holder.threads, "thread"))] if holder.threads > 1 else []
    worker = [("faint", words.brief(common_name(culprit.workers)))] if culprit.workers else []
    return [("", words.thread(holder.thread).removeprefix("the ")), *count, *worker, *ranks]


def waiting_place(stack: tuple[Frame, ...], is_brief: bool = False) -> Cell:
    if frame := Site(stack).frame:
        return [("strong", _line(frame)), *([("code", frame.source)] if frame.source else [])]
    return [("faint", "too brief to sample" if is_brief else "no Python line seen")]


def chosen(
    job: Job,
    rows: Sequence[Row],
    top: int | None,
    is_notable: Callable[[Row], bool],
    most: int = DEFAULT_TOP,
) -> list[Row]:
    """Unless a number is asked for, the notable ones and those that a finding cites."""
    if top is not None:
        return list(rows[:top])
    wanted = {*list(filter(is_notable, rows))[:most], *rows[:1]}
    wanted.update(*(finding.cites for finding in job.findings))  # type: ignore[arg-type]
    return [row for row in rows if row in wanted]
