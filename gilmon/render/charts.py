"""The HTML report's pictures, as inline SVG that needs no script."""

import math
from html import escape

from msgspec.structs import astuple

from gilmon.analysis.findings import words
from gilmon.analysis.job.breakdowns import flame_tree, step_grid
from gilmon.analysis.job.results import Job
from gilmon.analysis.summary import FlameFrame
from gilmon.messages import printable
from gilmon.model import Ints

_WIDTH = 1000
_MARGIN = 70
_ROW = 20
_LETTER = 6.8
_MAX_COLUMNS, _MAX_RANK_ROWS, _MAX_THREADS = 200, 64, 8
# The colour's class and the name of each part of a `TimeSpent`.
_TIME_PARTS = (
    ("native", "running"),
    ("wait", "{wait}"),
    ("user", "indirect {wait}"),
    ("thread", "run queue"),
    ("step", "blocked"),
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


def _frame_words(frame: FlameFrame) -> tuple[str, str]:
    """Its colour's class, and its label."""
    if frame.kind == "gc":
        return "native", f"gc, generation {frame.name}"
    if frame.kind in ("other", "unknown"):
        return "library", frame.kind
    return frame.kind, f"{frame.name} ({frame.place})" if frame.place else frame.name


def flame_graph(job: Job) -> str:
    root = flame_tree(job)
    if not root.caused_ns:
        return ""
    parts, deepest, pending = [], 0, [(root, 0.0, 0)]
    while pending:
        parent, x, depth = pending.pop()
        for frame, node in sorted(parent.children.items(), key=lambda item: -item[1].caused_ns):
            width = _WIDTH * node.caused_ns / root.caused_ns
            if width < 1:
                break
            kind, label = _frame_words(frame)
            share = words.percent(job.share_of_wait(node.caused_ns))
            tip = f"{label}: {words.duration(node.caused_ns)} ({share})"
            parts.append(_rect(f"frame {kind}", x, depth * _ROW, width, _ROW, tip))
            parts.append(_label(x + 4, depth * _ROW + 14, label, room=width - 6))
            pending.append((node, x, depth + 1))
            x, deepest = x + width, max(deepest, depth)
    return _svg("Flame graph of caused wait", (deepest + 1) * _ROW, parts)


def time_bar(job: Job) -> str:
    if job.steps is None or not (time := job.steps.mean).total:
        return ""
    parts, x = [], 0.0
    for row, ((kind, part), spent_ns) in enumerate(zip(_TIME_PARTS, astuple(time), strict=True)):
        width, key_x = _WIDTH * spent_ns / time.total, row * _WIDTH / len(_TIME_PARTS)
        name = part.format(wait=words.waiting(job))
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
    grid = step_grid(job)
    steps, duration, wait = grid.steps, grid.duration.max(axis=0), grid.gil_wait.max(axis=0)
    height, tallest, bins = 170, max(float(duration.max()), 1), _bins(len(steps), _MAX_COLUMNS)
    width = (_WIDTH - _MARGIN) / len(bins)
    parts = [
        _label(_MARGIN - 8, 12, words.duration(tallest), "end"),
        _label(_MARGIN - 8, height, "0", "end"),
    ]
    for index, some in enumerate(bins):
        row = some.start + int(duration[some].argmax())
        tip = (
            f"step {steps[row]}: {words.duration(duration[row])}, {words.waiting(job)} "
            f"{words.duration(wait[row])}"
        )
        for kind, value in (("step", duration[row]), ("wait", min(wait[row], duration[row]))):
            bar = height * value / tallest
            parts.append(_rect(kind, _MARGIN + index * width, height - bar, width * 0.85, bar, tip))
    return _svg(
        f"Step time against {words.waiting(job)}",
        height + _ROW,
        parts + _step_axis(steps, height + 15),
    )


def heat_map(job: Job) -> str:
    """Where ranks or steps outnumber the cells, each cell is the worst of its own."""
    if job.steps is None:
        return ""
    grid = step_grid(job)
    steps, wait, numbers = grid.steps, grid.gil_wait, grid.ranks
    rows, columns = _bins(len(numbers), _MAX_RANK_ROWS), _bins(len(steps), _MAX_COLUMNS)
    width, height = (_WIDTH - _MARGIN) / len(columns), min(_ROW + 4, 400 / len(rows))
    worst, parts = max(float(wait.max()), 1), []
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
        f"{words.heading(words.waiting(job))} by rank and step",
        bottom + _ROW,
        parts + _step_axis(steps, bottom + 15),
    )


def blocking_chart(job: Job) -> str:
    pairs = [pair for pair in job.blocking[:_MAX_THREADS] if pair[2] >= 0.002 * job.blocking[0][2]]
    left, parts = 470, []
    for row, (holder, waiter, caused_ns) in enumerate(pairs):
        y, label = row * (_ROW + 4), f"{holder} blocks {waiter}"
        width = (_WIDTH - left - _MARGIN) * caused_ns / max(pairs[0][2], 1)
        parts.append(_label(left - 8, y + 14, label, "end", left - 8))
        parts.append(_rect("wait", left, y, max(width, 1), _ROW, label))
        parts.append(_label(left + width + 6, y + 14, words.duration(caused_ns)))
    return _svg("Who blocks whom", len(pairs) * (_ROW + 4), parts) if pairs else ""
