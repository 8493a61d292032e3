"""Draws sections with rich."""

import io

from rich import box
from rich.console import Console, Group, RenderableType
from rich.constrain import Constrain
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gilmon.analysis.findings.headline import headline
from gilmon.analysis.findings.loops import has_frozen
from gilmon.analysis.job.diff import Comparison
from gilmon.analysis.job.job import Job
from gilmon.messages import printable
from gilmon.render.brief import brief_sections
from gilmon.render.cells import Cell, Code, Section
from gilmon.render.comparison import comparison_headline, comparison_sections
from gilmon.render.sections import report_sections

WIDTH = 100
# These columns leave the room to the lines of code beside them.
_NARROW = ("Thread", "Cause")
_STYLES = {"": "", "strong": "bold", "code": "cyan", "faint": "dim"}


def show(renderable: RenderableType) -> None:
    """Prints to stdout. A pipe gets the full width, not rich's 80 columns."""
    console = Console()
    if console.is_terminal:
        console.print(renderable)
    else:
        print(plain_text(renderable))


def plain_text(renderable: RenderableType) -> str:
    output = io.StringIO()
    Console(file=output, width=WIDTH, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def sections_of(job: Job, top: int | None = None, is_whole: bool = False) -> list[Section]:
    if is_whole or top:
        return report_sections(job, top)
    opening = headline(job)
    return brief_sections(job, lambda some: plain_text(_page(opening, some, False)).count("\n") + 1)


def report(job: Job, top: int | None = None, is_whole: bool = False) -> RenderableType:
    is_alarming = job.is_contended or has_frozen(job)
    return _page(headline(job), sections_of(job, top, is_whole), is_alarming)


def comparison(changes: Comparison) -> RenderableType:
    is_worse = changes.outcome == "worse"
    return _page(comparison_headline(changes), comparison_sections(changes), is_worse)


def _page(opening: str, sections: list[Section], alarming: bool) -> RenderableType:
    parts: list[RenderableType] = [
        Text(printable(opening), "bold yellow" if alarming else "bold green")
    ]
    for section in sections:
        parts += [Text(), *[Text(section.title, "bold underline")] * bool(section.title)]
        parts += map(_paragraph, section.text)
        if section.rows:
            parts.append(_table(section))
        parts += map(_paragraph, section.footnotes)
        if section.findings:
            findings = Table.grid(padding=(0, 1), pad_edge=True)
            findings.add_column(style="magenta", no_wrap=True)
            findings.add_column(overflow="fold")
            for finding in section.findings:
                findings.add_row(Text(printable(finding.kind)), _prose(finding.message))
            parts.append(findings)
    return Constrain(Group(*parts), WIDTH)


def _paragraph(text: str) -> RenderableType:
    if isinstance(text, Code):
        return Text("\n".join(["", *map(printable, text.split("\n")), ""]), _STYLES["code"])
    return Padding(_prose(text), (0, 0, 0, 1), expand=False)


def _prose(sentence: str) -> Text:
    text = Text("\n".join(map(printable, sentence.rstrip("\n").split("\n"))))
    text.highlight_regex("`[^`]+`", _STYLES["code"])
    return text


def _cell(cell: Cell | str) -> Text:
    lines = [("", cell)] if isinstance(cell, str) else cell
    return Text("\n").join(Text(printable(text), _STYLES[style]) for style, text in lines)


def _table(section: Section) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", collapse_padding=True)
    rows = [list(map(_cell, row)) for row in section.rows]
    for index, heading in enumerate(section.columns):
        if heading.startswith(">"):
            table.add_column(heading[1:], justify="right", no_wrap=True)
        elif heading in _NARROW and "Where" in section.columns:
            longest = max(len(word) for row in rows for word in [*row[index].plain.split(), ""])
            table.add_column(heading, overflow="fold", max_width=min(max(longest, 15), 28))
        else:
            table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
