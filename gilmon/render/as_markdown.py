"""Draws sections as Markdown, for a pull request or a chat."""

import re
from collections.abc import Iterator

from gilmon.messages import printable
from gilmon.render.cells import Cell, Code, Section

_CODE = re.compile(r"(?<!`)(`[^`]+`)(?!`)")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#$]")


def page(opening: str, sections: list[Section]) -> str:
    blocks = [f"**{_prose(opening)}**"]
    for section in sections:
        blocks += [f"### {_text(section.title)}"] * bool(section.title)
        blocks += map(_paragraph, section.text)
        blocks.append("\n".join(_table(section)))
        blocks += map(_paragraph, section.footnotes)
        blocks.append(
            "\n".join(f"- {_text(f.kind)}: {_prose(f.message)}" for f in section.findings)
        )
    return "\n\n".join(filter(None, blocks))


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _prose(sentence: str) -> str:
    def line(text: str) -> str:
        parts = _CODE.split(printable(text))
        return "".join(part if index % 2 else _text(part) for index, part in enumerate(parts))

    return "<br>".join(map(line, sentence.strip().split("\n")))


def _paragraph(text: str) -> str:
    if isinstance(text, Code):
        return "\n".join(f"    {printable(line)}" for line in text.split("\n"))
    return _prose(text)


def _cell(cell: Cell | str) -> str:
    lines = [("", cell)] if isinstance(cell, str) else cell
    return "<br>".join(
        f"`{printable(text)}`" if style == "code" and not set(text) & set("`|") else _text(text)
        for style, text in lines
        if text
    )


def _table(section: Section) -> Iterator[str]:
    if section.rows:
        headings = [_text(heading.removeprefix(">")) for heading in section.columns]
        rules = ["--:" if heading.startswith(">") else "---" for heading in section.columns]
        for cells in (headings, rules, *(map(_cell, row) for row in section.rows)):
            yield f"| {' | '.join(cells)} |"
