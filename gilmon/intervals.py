"""Arithmetic on columns: intervals, groups and numbering."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from struct import pack
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

from gilmon.model import Blame, Floats, Holds, Ints, Mask, S, Spans

FOREVER = np.iinfo(np.int64).max // 2
Key = TypeVar("Key", bound=Hashable)


def integers(values: list[int]) -> Ints:
    """Packing a list takes half the time that numpy needs to convert it."""
    return np.frombuffer(pack(f"{len(values)}q", *values), np.int64)


class Numbering(Generic[Key]):
    """Numbers things in the order in which they are first seen, starting with `first`."""

    def __init__(self, *first: Key) -> None:
        self._numbers: dict[Key, int] = defaultdict(itertools.count().__next__)
        self.of(first)

    def __reduce__(self) -> tuple[Any, ...]:
        return Numbering, tuple(self._numbers)

    def number(self, key: Key) -> int:
        return self._numbers[key]

    def of(self, keys: Iterable[Key]) -> Ints:
        return integers(list(map(self._numbers.__getitem__, keys)))

    def of_rows(self: "Numbering[Any]", *columns: list[Any]) -> Ints:
        """Numbers tuples. Traces come sorted by thread, so most batches have just one key."""
        count = len(columns[0])
        if count and all(column.count(column[0]) == count for column in columns):
            return np.full(count, self.number(tuple(column[0] for column in columns)))
        return self.of(zip(*columns, strict=True))

    def in_order(self) -> list[Key]:
        return list(self._numbers)


class Coverage:
    """How many of some intervals are open at each time, and the integral of that."""

    def __init__(self, spans: Spans, weights: Floats | None = None) -> None:
        """In the integral each interval counts by its weight, such as a folded row's density."""
        times = np.concatenate((spans.start, spans.end))
        order = np.argsort(times, kind="stable")
        self.times: Ints = np.append(0, times[order])
        self.level: Ints = np.append(0, np.cumsum(np.where(order < len(spans), 1, -1)))
        self._height: Any = self.level
        if weights is not None and (weights != 1).any():
            self._height = np.append(0, np.cumsum(np.append(weights, -weights)[order]))
            # What rounding leaves over must not count through the ages in which nothing is open.
            self._height[self.level == 0] = 0
        self._integral = np.append(0, np.cumsum(self._height[:-1] * np.diff(self.times)))

    def stretch(self, times: Ints) -> Ints:
        """Returns an index that changes wherever an interval begins or ends."""
        return np.maximum(np.searchsorted(self.times, times, "right") - 1, 0)

    def _until(self, times: Ints) -> Ints:
        index = self.stretch(times)
        total = self._integral[index] + self._height[index] * (times - self.times[index])
        return total if total.dtype == np.int64 else rounded(total)

    def between(self, start: Ints, end: Ints) -> Ints:
        return self._until(end) - self._until(start)

    def within(self, spans: Spans) -> Ints:
        return self.between(spans.start, spans.end)


class EndToEnd:
    """Lays the threads' times one after another, so that one pass over them serves all threads.
    Each thread gets the time from the first of its `spans` to the last."""

    def __init__(self, spans: Spans, threads: int) -> None:
        self._end = max_by(spans.thread, spans.end, threads)
        self._start = np.minimum(min_by(spans.thread, spans.start, threads), self._end)
        lengths = self._end - self._start + 1
        # From 1, since `gaps` takes every span to begin after time 0.
        self._shift = np.cumsum(lengths) - lengths - self._start + 1

    def moved(self, spans: S) -> S:
        low, high, shift = (c[spans.thread] for c in (self._start, self._end, self._shift))
        start, end = (np.clip(times, low, high) + shift for times in (spans.start, spans.end))
        return replace(spans, start=start, end=end)

    def moved_back(self, spans: S) -> S:
        return spans.shifted(-self._shift[spans.thread])


def time_within(windows: Spans, spans: Spans, weights: Floats | None = None) -> Floats:
    """Returns for each window the weighted time of those spans in it that have its thread."""
    if not len(windows) or not len(spans):
        return np.zeros(len(windows))
    if (spans.thread == spans.thread[0]).all():
        is_own = windows.thread == spans.thread[0]
        return np.where(is_own, Coverage(spans, weights).within(windows), 0.0)
    layout = EndToEnd(spans, int(max(windows.thread.max(), spans.thread.max())) + 1)
    return Coverage(layout.moved(spans), weights).within(layout.moved(windows)).astype(np.float64)


def most_at_once(spans: Spans) -> int:
    return max(int(Coverage(spans[spans.duration > 0]).level.max()), 1)


def rounded(values: Floats) -> Ints:
    return np.rint(values).astype(np.int64)


def edges(*tables: Spans) -> Ints:
    """Returns every start and end, in order."""
    columns = [times for spans in tables for times in (spans.start, spans.end)]
    # The columns are nearly in order, which only the stable sort makes use of.
    return np.sort(np.concatenate(columns), kind="stable")


def longest(spans: Spans, count: int) -> Mask:
    chosen = np.full(len(spans), len(spans) <= count)
    if len(spans) > count:
        chosen[np.argsort(-spans.duration, kind="stable")[:count]] = True
    return chosen


def expand(first: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Lists ranges of `counts` numbers from `first`. Returns each one's range, and the numbers."""
    rows = np.repeat(np.arange(len(first)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts - first)[rows]


def run_starts(*keys: Ints) -> Mask:
    """Marks the first row, and each in which a key differs from the row before."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def distinct(values: Ints) -> Ints:
    """Stands in for np.unique, which is many times slower on values that are nearly in order."""
    values = np.sort(values[run_starts(values)], kind="stable")
    return values[run_starts(values)]


def rows_by(part: Ints, count: int | None = None) -> list[Ints]:
    """Returns the rows of each part from 0 to `count` - 1, in one pass however many there are."""
    order = np.argsort(part, kind="stable")
    count = int(part.max(initial=-1)) + 1 if count is None else count
    bounds = np.searchsorted(part[order], np.arange(count + 1))
    return [order[first:last] for first, last in itertools.pairwise(bounds)]


def split(spans: S, part: Ints, count: int) -> list[S]:
    if count == 1 and not part.any():
        return [spans]
    return [spans[rows] for rows in rows_by(part, count)]


def union(spans: Spans) -> Spans:
    """Returns the same time as disjoint intervals, in order."""
    if not len(spans):
        return Spans.empty()
    spans = Spans.join([spans])[np.argsort(spans.start, kind="stable")]
    reach = np.maximum.accumulate(spans.end)
    first = np.flatnonzero(np.concatenate(([True], spans.start[1:] > reach[:-1])))
    return Spans.of(0, spans.start[first], np.maximum.reduceat(spans.end, first))


def gaps(spans: Spans, start: int = 0, end: int = FOREVER) -> Spans:
    """Returns the time between `start` and `end` that no span covers."""
    covered = union(spans)
    return Spans.of(0, np.append(start, covered.end), np.append(covered.start, end))


def intersect(spans: S, windows: Spans) -> tuple[S, Ints, Ints]:
    """Returns the pieces of `spans` inside `windows`, which are disjoint and in order.

    Also returns, for each piece, the row of its span and the row of its window.
    """
    first = np.searchsorted(windows.end, spans.start, "right")
    counts = np.maximum(np.searchsorted(windows.start, spans.end, "left") - first, 0)
    rows, window = expand(first, counts)
    pieces = spans[rows]
    start = np.maximum(pieces.start, windows.start[window])
    end = np.minimum(pieces.end, windows.end[window])
    return replace(pieces, start=start, end=end), rows, window


def containing(spans: Spans, times: Ints) -> Ints:
    """Returns the row of the span that contains each time, or -1. The spans are disjoint and in
    order."""
    rows = np.searchsorted(spans.start, times, "right") - 1
    return np.where(times < np.append(spans.end, 0)[rows], rows, -1)


def hold_of(holds: Spans, parts: Spans) -> Ints:
    """Returns the row of the hold of the same thread in which each part begins, or -1."""
    if not len(holds):
        return np.full(len(parts), -1)

    def checked(rows: Ints, parts: Spans) -> Ints:
        is_inside = (holds.start[rows] <= parts.start) & (parts.start < holds.end[rows])
        return np.where(is_inside & (holds.thread[rows] == parts.thread), rows, -1)

    started = np.searchsorted(holds.start, parts.start, "right")
    result = checked(started - 1, parts)
    # It is not the last to have begun where the folded holds of several threads overlap, or where
    # times were cut to microseconds and a hold of no length hides it.
    if len(rest := np.flatnonzero(result < 0)):
        rows = np.flatnonzero(holds.end > holds.start)
        keys = np.append(-1, np.sort(holds.thread[rows] * len(holds) + rows, kind="stable"))
        latest = keys[np.searchsorted(keys, parts.thread[rest] * len(holds) + started[rest]) - 1]
        result[rest] = checked(latest % len(holds), parts[rest])
    return result


def following(spans: Spans, thread: Ints, times: Ints) -> Ints:
    """Returns the row of the same thread's first span that begins at or after each time, or -1."""
    rows = np.flatnonzero(np.isin(spans.thread, thread))
    rows = rows[np.argsort(spans.start[rows], kind="stable")]
    size = len(rows) + 1
    keys = np.append(np.sort(spans.thread[rows] * size + np.arange(len(rows))), FOREVER)
    found = keys[np.searchsorted(keys, thread * size + np.searchsorted(spans.start[rows], times))]
    return np.append(rows, -1)[np.where(found // size == thread, found % size, -1)]


def contended_parts(holds: Holds, waits: Spans) -> tuple[Blame, Ints]:
    """Returns the end of each hold from the moment that someone waited, and the rows of those
    holds."""
    waiting = union(waits)
    rows = np.searchsorted(waiting.end, holds.start, "right")
    since = np.maximum(np.append(waiting.start, FOREVER)[rows], holds.start)
    contended = np.flatnonzero(since < holds.end)
    parts = holds[contended]
    since = since[contended]
    held = rounded((parts.end - since) * parts.density)
    return Blame.of(parts.thread, since, parts.end, held=held), contended


def sum_by(keys: Ints, values: npt.NDArray[Any], size: int) -> Floats:
    return np.bincount(keys, values, size).astype(np.float64, copy=False)


def heaviest(keys: Ints, weights: Floats) -> int:
    """Returns the key whose rows weigh the most."""
    totals = sum_by(keys, weights, 0)
    return int(keys[totals[keys].argmax()])


def by_step(steps: Ints, rows: Sequence[tuple[Any, Any]]) -> Floats:
    """Makes a row of each pair of step numbers and values, with NaN for the `steps` it lacks."""
    matrix = np.full((len(rows), len(steps)), np.nan)
    for row, (numbers, values) in zip(matrix, rows, strict=True):
        wanted = np.isin(numbers, steps)
        row[np.searchsorted(steps, numbers)[wanted]] = np.array(values)[wanted]
    return matrix


def max_by(keys: Ints, values: npt.NDArray[Any], size: int) -> Any:
    """Gives zero for a key that has no values."""
    result = np.zeros(size, values.dtype)
    np.maximum.at(result, keys, values)
    return result


def median_by(keys: Ints, values: npt.NDArray[Any]) -> Floats:
    """Every key from 0 to the largest must have a value."""
    ordered = values[np.lexsort((values, keys))]
    counts = np.bincount(keys)
    first = np.cumsum(counts) - counts
    return (ordered[first + (counts - 1) // 2] + ordered[first + counts // 2]) / 2  # type: ignore[no-any-return]


def min_by(keys: Ints, values: Ints, size: int) -> Ints:
    """Gives FOREVER for a key that has no values."""
    result = np.full(size, FOREVER)
    np.minimum.at(result, keys, values)
    return result


def group(*keys: Ints) -> tuple[Ints, Ints]:
    """Returns the first row with each distinct combination of keys, and the group of every row. The
    groups are in the order of their keys."""
    if len(keys[0]) < 2:
        return np.arange(len(keys[0])), np.arange(len(keys[0]))
    lowest = [int(key.min(initial=FOREVER)) for key in keys]
    sizes = [int(key.max(initial=low)) - low + 1 for key, low in zip(keys, lowest, strict=True)]
    if math.prod(sizes) < FOREVER:  # One key sorts several times as fast as two.
        packed = keys[0] - lowest[0]
        for key, low, size in zip(keys[1:], lowest[1:], sizes[1:], strict=True):
            packed = packed * size + (key - low)
        keys = (packed,)
    if math.prod(sizes) <= 4 * len(keys[0]):  # And so few combinations need no sorting.
        first = min_by(keys[0], np.arange(len(keys[0])), math.prod(sizes))
        return first[first < FOREVER], (np.cumsum(first < FOREVER) - 1)[keys[0]]
    order = np.lexsort(keys[::-1])
    starts = run_starts(*(key[order] for key in keys))
    groups = np.empty(len(order), np.int64)
    groups[order] = np.cumsum(starts) - 1
    return order[starts], groups
