"""The HTML report's pictures, as inline SVG that needs no script."""

import math
from collections import Counter
from dataclasses import dataclass, field
from html import escape

import numpy as np
from msgspec.structs import astuple

from gilmon.analysis.findings import words
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.job.job import Job
from gilmon.messages import printable
from gilmon.model import Ints
from gilmon.sites import Site

_WIDTH = 1000
_MARGIN = 70
_ROW = 20
_LETTER = 6.8
_MAX_COLUMNS = 200
_MAX_RANK_ROWS = 64
_MAX_THREADS = 8
# The colour's class and the name of each part of a `TimeSpent`.
_TIME_PARTS = (
    ("native", "running"),
    ("wait", "{wait}"),
    ("user", "indirect {wait}"),
    ("thread", "run queue"),
    ("step", "blocked"),
    ("library", "GPU wait"),
)


def text(name: str) -> str:
    return escape(printable(name))


def _svg(label: str, height: float, parts: list[str]) -> str:
    return (
        f'<svg role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {height:.0f}">'
        f"{''.join(parts)}</svg>"
    )


def _rect(
    kind: str, x: float, y: float, width: float, height: float, tip: str, opacity: float = 1
) -> str:
    shade = f' fill-opacity="{opacity:.2f}"' if opacity < 1 else ""
    return (
        f'<rect class="{kind}" x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" '
        f'height="{height:.1f}"{shade}>'
        f"<title>{text(tip)}</title></rect>"
    )


def _label(x: float, y: float, content: str, anchor: str = "start", room: float = _WIDTH) -> str:
    letters = int(room / _LETTER)
    if letters < 3:
        return ""
    shown = content if len(content) <= letters else content[: letters - 1] + "…"
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(shown)}</text>'


@dataclass
class _Frame:
    """Its children go by their colour's class and their label."""

    caused_ns: float = 0
    children: dict[tuple[str, str], "_Frame"] = field(default_factory=dict)


def _frames(site: Site | None) -> list[tuple[str, str]]:
    if site is None:
        return [("library", "other")]
    frames = [
        ("library" if frame.in_library else "user", f"{frame.function} ({frame.place})")
        for frame in site.stack[::-1]
    ]
    frames += [("native", frame.function) for frame in site.native[::-1]]
    if site.cause == "gc":
        frames.append(("native", f"gc, generation {site.generation}"))
    return frames or [("library", "unknown")]


def flame_graph(job: Job) -> str:
    totals: Counter[tuple[str, Site | None]] = Counter()
    for thread, site, caused_ns in (row for rank in job.ranks for row in rank.stacks):
        totals[thread, site] += round(caused_ns)
    root = _Frame(totals.total())
    for (thread, site), caused_ns in totals.items():
        node = root
        for frame in (("thread", thread), *_frames(site)):
            node = node.children.setdefault(frame, _Frame())
            node.caused_ns += caused_ns
    if not root.caused_ns:
        return ""
    parts = []
    deepest = 0
    pending = [(root, 0.0, 0)]
    while pending:
        parent, x, depth = pending.pop()
        for frame, node in sorted(parent.children.items(), key=lambda item: -item[1].caused_ns):
            width = _WIDTH * node.caused_ns / root.caused_ns
            if width < 1:
                break
            kind, label = frame
            share = words.percent(job.share_of_wait(node.caused_ns))
            tip = f"{label}: {words.duration(node.caused_ns)} ({share})"
            parts.append(_rect(f"frame {kind}", x, depth * _ROW, width, _ROW, tip))
            parts.append(_label(x + 4, depth * _ROW + 14, label, room=width - 6))
            pending.append((node, x, depth + 1))
            x = x + width
            deepest = max(deepest, depth)
    return _svg("Flame graph of caused wait", (deepest + 1) * _ROW, parts)


def time_bar(job: Job) -> str:
    if job.steps is None or not (time := job.steps.mean).total:
        return ""
    parts = []
    x = 0.0
    shown = _TIME_PARTS if time.device else _TIME_PARTS[:-1]
    for row, ((kind, part), spent_ns) in enumerate(zip(shown, astuple(time), strict=False)):
        width = _WIDTH * spent_ns / time.total
        key_x = row * _WIDTH / len(shown)
        name = part.format(wait=Terms(job).waiting)
        label = f"{name} {words.duration(spent_ns)}"
        parts.append(_rect(kind, x, 0, width, 1.5 * _ROW, label))
        parts += [
            _rect(kind, key_x, 2 * _ROW, 12, 12, name),
            _label(key_x + 18, 2 * _ROW + 11, label),
        ]
        x += width
    return _svg("Where a step's time goes", 3 * _ROW, parts)


def _bins(count: int, limit: int) -> list[slice]:
    size = math.ceil(count / limit)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def _step_axis(steps: Ints, y: float) -> list[str]:
    return [_label(_MARGIN, y, f"step {steps[0]}"), _label(_WIDTH, y, f"step {steps[-1]}", "end")]


def step_chart(job: Job) -> str:
    """Where steps outnumber the bars, each bar is the slowest of its steps."""
    if job.steps is None:
        return ""
    steps = job.what_if.steps.numbers
    duration = np.nanmax(job.what_if.steps.matrix("duration"), axis=0)
    wait = np.nanmax(job.what_if.steps.held_up, axis=0)
    height = 170
    tallest = max(float(duration.max()), 1)
    bins = _bins(len(steps), _MAX_COLUMNS)
    width = (_WIDTH - _MARGIN) / len(bins)
    parts = [
        _label(_MARGIN - 8, 12, words.duration(tallest), "end"),
        _label(_MARGIN - 8, height, "0", "end"),
    ]
    for index, some in enumerate(bins):
        row = some.start + int(duration[some].argmax())
        tip = (
            f"step {steps[row]}: {words.duration(duration[row])}, {Terms(job).waiting} "
            f"{words.duration(wait[row])}"
        )
        for kind, value in (("step", duration[row]), ("wait", min(wait[row], duration[row]))):
            bar = height * value / tallest
            parts.append(_rect(kind, _MARGIN + index * width, height - bar, width * 0.85, bar, tip))
    return _svg(
        f"Step time against {Terms(job).waiting}",
        height + _ROW,
        parts + _step_axis(steps, height + 15),
    )


def heat_map(job: Job) -> str:
    """Where ranks or steps outnumber the cells, each cell is the worst of its own."""
    if job.steps is None:
        return ""
    steps = job.what_if.steps.numbers
    wait = np.nan_to_num(job.what_if.steps.held_up)
    numbers = [rank.rank for rank in job.what_if.steps.ranks]
    rows = _bins(len(numbers), _MAX_RANK_ROWS)
    columns = _bins(len(steps), _MAX_COLUMNS)
    width, height = (_WIDTH - _MARGIN) / len(columns), min(_ROW + 4, 400 / len(rows))
    worst = max(float(wait.max()), 1)
    parts = []
    for y, ranks in enumerate(rows):
        name = words.ranks(numbers[ranks]) if numbers[ranks.start] is not None else "process"
        parts.append(_rect("cell", _MARGIN, y * height, _WIDTH - _MARGIN, height - 1, name))
        if y % math.ceil(14 / height) == 0:
            parts.append(
                _label(_MARGIN - 8, y * height + height / 2 + 4, name.replace("ranks ", ""), "end")
            )
        for x, some in enumerate(columns):
            if (value := float(wait[ranks, some].max())) >= 0.01 * worst:
                tip = f"{name}, step {steps[some.start]}: {words.duration(value)}"
                parts.append(
                    _rect(
                        "wait",
                        _MARGIN + x * width,
                        y * height,
                        width,
                        height - 1,
                        tip,
                        value / worst,
                    )
                )
    bottom = len(rows) * height
    parts.append(_label(_WIDTH / 2, bottom + 15, f"full colour: {words.duration(worst)}", "middle"))
    return _svg(
        f"{words.heading(Terms(job).waiting)} by rank and step",
        bottom + _ROW,
        parts + _step_axis(steps, bottom + 15),
    )


def blocking_chart(job: Job) -> str:
    totals: Counter[tuple[str, str]] = Counter()
    for holder, waiter, caused_ns in (row for rank in job.ranks for row in rank.blocking):
        totals[holder, waiter] += round(caused_ns)
    worst = totals.most_common(_MAX_THREADS)
    pairs = [(*pair, ns) for pair, ns in worst if ns >= 0.002 * worst[0][1]]
    left = 470
    parts = []
    for row, (holder, waiter, caused_ns) in enumerate(pairs):
        y = row * (_ROW + 4)
        label = f"{holder} blocks {waiter}"
        width = (_WIDTH - left - _MARGIN) * caused_ns / max(pairs[0][2], 1)
        parts.append(_label(left - 8, y + 14, label, "end", left - 8))
        parts.append(_rect("wait", left, y, max(width, 1), _ROW, label))
        parts.append(_label(left + width + 6, y + 14, words.duration(caused_ns)))
    return _svg("Who blocks whom", len(pairs) * (_ROW + 4), parts) if pairs else ""
