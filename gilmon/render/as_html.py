"""One self-contained page, with no script and nothing fetched."""

import re
from importlib import resources

from gilmon.analysis.findings import words
from gilmon.analysis.findings.headline import headline
from gilmon.analysis.findings.loops import has_frozen
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.job.job import Job
from gilmon.render import charts, loop_sections
from gilmon.render.cells import Cell, Code, Section
from gilmon.render.charts import text
from gilmon.render.sections import report_sections

_CHARTS = (
    (
        "Where a step's time goes",
        "The mean step. Indirect wait is that of the threads on which the trainer was blocked.",
        charts.time_bar,
    ),
    (
        "Wait caused, by stack",
        "Width is the victims' wait. Your code is orange, libraries are pale, native code is blue.",
        charts.flame_graph,
    ),
    (
        "Step time against {wait}",
        "Each bar is a step; the orange part is {wait}, its own and indirect.",
        charts.step_chart,
    ),
    (
        "Who blocks whom",
        "Among all threads of the training process, victims or not.",
        charts.blocking_chart,
    ),
    ("{wait} by rank and step", "A stall on any rank holds up the step on all.", charts.heat_map),
)


def page(job: Job, top: int | None) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">"
        f'<title>gilmon report</title>{_style()}</head>\n<body class="gilmon">'
        f"{_body(job, top)}</body></html>\n"
    )


def fragment(job: Job) -> str:
    """Returns the page's body, for a notebook."""
    return f'{_style()}<div class="gilmon tex2jax_ignore mathjax_ignore">{_body(job, None)}</div>'


def _style() -> str:
    return (
        f"<style>{resources.files(__package__).joinpath('report.css').read_text('utf-8')}</style>"
    )


def _body(job: Job, top: int | None) -> str:
    sections = report_sections(job, top)
    # These hold the answer, and come before the charts.
    leading = ("Experiments", loop_sections.TITLE, Terms(job).holders_title, "Findings")
    wait = Terms(job).waiting
    tone = "contended" if job.is_contended or has_frozen(job) else job.verdict
    parts = [f'<h1 class="{tone}">{text(headline(job))}</h1>']
    parts += [_section(section) for section in sections if section.title in leading]
    for title, caption, draw in _CHARTS:
        if picture := draw(job):
            parts.append(
                f"<h2>{words.heading(title.format(wait=wait))}</h2>"
                f'<p class="faint">{caption.format(wait=wait)}</p>{picture}'
            )
    parts += [_section(section) for section in sections if section.title not in leading]
    return "\n".join(parts)


def _prose(sentence: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", "\n".join(map(text, sentence.split("\n"))))


def _paragraph(line: str) -> str:
    return f"<pre>{_prose(line)}</pre>" if isinstance(line, Code) else f"<p>{_prose(line)}</p>"


def _cell(cell: Cell | str) -> str:
    if isinstance(cell, str):
        return text(cell)
    return "".join(f'<div class="{style}">{text(line)}</div>' for style, line in cell)


def _section(section: Section) -> str:
    parts = [
        f"<h2>{text(section.title)}</h2>",
        *map(_paragraph, section.text),
    ]
    for finding in section.findings:
        kind = f'<span class="kind">{text(finding.kind)}</span>'
        parts.append(f'<p class="finding">{kind}{_prose(finding.message)}</p>')
    if section.rows:
        classes = [
            ' class="figure"' if heading.startswith(">") else "" for heading in section.columns
        ]
        headings = (
            f"<th{c}>{text(h.lstrip('>'))}</th>"
            for c, h in zip(classes, section.columns, strict=True)
        )
        parts.append(f"<table><tr>{''.join(headings)}</tr>")
        for row in section.rows:
            cells = (f"<td{c}>{_cell(cell)}</td>" for c, cell in zip(classes, row, strict=True))
            parts.append(f"<tr>{''.join(cells)}</tr>")
        parts.append("</table>")
    parts += map(_paragraph, section.footnotes)
    return "".join(parts)
