"""Headed tables of text, which the terminal and the HTML page each draw in their way."""

from dataclasses import dataclass, field

from gilmon.analysis.findings import words
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.results import Finding, Job
from gilmon.analysis.roles import common_name
from gilmon.model import Frame, Site, user_frame

DEFAULT_TOP = 5
MINOR_SHARE = 0.01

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


def _line(frame: Frame) -> str:
    return f"{frame.place} in {frame.function}"


def where_cell(site: Site) -> Cell:
    lines: Cell = []
    own = user_frame(site.stack)
    if own:
        lines += [("strong", _line(own)), ("code", own.source)]
    if site.stack and site.stack[0] != own:
        lines.append(("" if own else "strong", _line(site.stack[0])))
        lines.append(("code", "" if own else site.stack[0].source))
    lines.append(("faint", words.native_chain(site)))
    return [line for line in lines if line[1]] or [("faint", "no sample")]


def thread_cell(job: Job, culprit: Culprit) -> Cell:
    ranks = [("faint", words.ranks(culprit.ranks, 3))] if job.is_distributed else []
    holder = culprit.holder
    count = [("faint", words.counted(holder.threads, "thread"))] if holder.threads > 1 else []
    worker = [("faint", common_name(culprit.workers))] if culprit.workers else []
    return [("", words.thread(holder.thread).removeprefix("the ")), *count, *worker, *ranks]


def waiting_place(stack: tuple[Frame, ...]) -> Cell:
    return where_cell(Site(stack))[:2] if stack else [("faint", "too brief to sample")]
