"""Arithmetic on columns of intervals."""

import itertools
from dataclasses import replace

import numpy as np

from gilmon.model import Floats, Ints, Mask, Spans

FOREVER = np.iinfo(np.int64).max // 2


class Coverage:
    """How many of some intervals are open at each time, and the integral of that."""

    def __init__(self, spans: Spans) -> None:
        times = np.concatenate((spans.start, spans.end))
        order = np.argsort(times, kind="stable")
        self.times: Ints = np.concatenate(([0], times[order]))
        self.level: Ints = np.concatenate(([0], np.cumsum(np.where(order < len(spans), 1, -1))))
        self._integral = np.concatenate(([0], np.cumsum(self.level[:-1] * np.diff(self.times))))

    def stretch(self, times: Ints) -> Ints:
        """An index that changes wherever an interval begins or ends."""
        return np.maximum(np.searchsorted(self.times, times, "right") - 1, 0)

    def _until(self, times: Ints) -> Ints:
        index = self.stretch(times)
        return self._integral[index] + self.level[index] * (times - self.times[index])

    def between(self, start: Ints, end: Ints) -> Ints:
        return self._until(end) - self._until(start)

    def within(self, spans: Spans) -> Ints:
        return self.between(spans.start, spans.end)


def run_starts(*keys: Ints) -> Mask:
    """True for the first row, and wherever a key differs from the row before."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def split(spans: Spans, part: Ints, count: int) -> list[Spans]:
    """The rows of each part from 0 to `count` - 1, in one pass however many there are."""
    if count == 1 and not part.any():
        return [spans]
    order = np.argsort(part, kind="stable")
    bounds = np.searchsorted(part[order], np.arange(count + 1))
    return [spans[order[first:last]] for first, last in itertools.pairwise(bounds)]


def union(spans: Spans) -> Spans:
    """The same time as disjoint intervals, in order."""
    if not len(spans):
        return spans
    spans = spans[np.argsort(spans.start, kind="stable")]
    reach = np.maximum.accumulate(spans.end)
    first = np.flatnonzero(np.concatenate(([True], spans.start[1:] > reach[:-1])))
    return Spans.of(0, spans.start[first], np.maximum.reduceat(spans.end, first))


def gaps(spans: Spans, start: int = 0, end: int = FOREVER) -> Spans:
    """The time between `start` and `end` that no span covers."""
    covered = union(spans)
    return Spans.of(0, np.append(start, covered.end), np.append(covered.start, end))


def intersect(spans: Spans, windows: Spans) -> tuple[Spans, Ints, Ints]:
    """The pieces of `spans` inside `windows`, which are disjoint and in order.

    Also returns, for each piece, the row of its span and the row of its window.
    """
    first = np.searchsorted(windows.end, spans.start, "right")
    counts = np.maximum(np.searchsorted(windows.start, spans.end, "left") - first, 0)
    rows = np.repeat(np.arange(len(spans)), counts)
    window = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts - first, counts)
    pieces = spans[rows]
    start = np.maximum(pieces.start, windows.start[window])
    end = np.minimum(pieces.end, windows.end[window])
    return replace(pieces, start=start, end=end), rows, window


def containing(spans: Spans, times: Ints) -> Ints:
    """The row of the span that contains each time, or -1. The spans are disjoint and in order."""
    rows = np.searchsorted(spans.start, times, "right") - 1
    return np.where(times < np.append(spans.end, 0)[rows], rows, -1)


def hold_of(holds: Spans, parts: Spans) -> Ints:
    """The row of the hold in which each part begins, or -1."""
    rows = np.full(len(parts), -1)
    for thread in np.unique(parts.thread):
        # Where times were cut to microseconds, a hold can have no length and hide the next.
        own = np.flatnonzero((holds.thread == thread) & (holds.end > holds.start))
        wanted = parts.thread == thread
        rows[wanted] = np.append(own, -1)[containing(holds[own], parts.start[wanted])]
    return rows


def contended_parts(holds: Spans, waits: Spans) -> tuple[Spans, Ints]:
    """The end of each hold from the moment that someone waited, and the rows of those holds."""
    waiting = union(waits)
    rows = np.searchsorted(waiting.end, holds.start, "right")
    since = np.maximum(np.append(waiting.start, FOREVER)[rows], holds.start)
    contended = np.flatnonzero(since < holds.end)
    parts, since = holds[contended], since[contended]
    held = np.rint((parts.end - since) * parts.density)
    return Spans.of(parts.thread, since, parts.end, 0, held), contended


def sum_by(keys: Ints, values: Ints | Floats, size: int) -> Floats:
    return np.bincount(keys, values, size).astype(np.float64)


def max_by(keys: Ints, values: Ints | Floats, size: int) -> Floats:
    result = np.zeros(size)
    np.maximum.at(result, keys, values.astype(np.float64))
    return result


def group(*keys: Ints) -> tuple[Ints, Ints]:
    """The first row with each distinct combination of keys, and the group of every row."""
    order = np.lexsort(keys[::-1])
    starts = run_starts(*(key[order] for key in keys))
    groups = np.empty(len(order), np.int64)
    groups[order] = np.cumsum(starts) - 1
    return order[starts], groups
