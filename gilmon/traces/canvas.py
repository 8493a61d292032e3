"""Defines what a process is drawn with: the shapes, their rows, and the words for a site."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gilmon.intervals import (
    group,
    run_starts,
    sum_by,
)
from gilmon.model import (
    Ints,
    Process,
    Spans,
)
from gilmon.sites import Site
from gilmon.traces import events

_FRAMES_SHOWN = 12
_BATCH = 10_000

# Partly overlapping slices on one tid are dropped, so each kind has a row of its own.
GIL_ROW = events.FIRST_ROW
REUSED_TID_STEP = 10_000_000
CALL_ROW = 1_500_000_000
PAUSE_ROW = 1_510_000_000
PAUSING_ROW = 1_520_000_000
FREEZE_ROW = 1_530_000_000
GAP_ROW = 1_540_000_000
DEVICE_BUSY_ROW = 1_550_000_000
DEVICE_DRY_ROW = 1_560_000_000
TRIAL_ROW = 1_570_000_000
GROUP_ROW = 1_580_000_000
GC_ROW = 1_600_000_000
STEP_ROW = 1_700_000_000
ACTIVITY_ROW = 1_800_000_000
MUTED_ROW = 1_900_000_000
FOLDED_ROW = 2_000_000_000
BLOCKED_ROW = 2_100_000_000
FOLDED_BLOCKS_ROW = 2_110_000_000
ASLEEP_ROW = 2_120_000_000
RUNNING_ROW = 2_130_000_000

Args = dict[str, Any]


@dataclass
class Slices:
    pid: int
    category: str
    spans: Spans  # Its `thread` column holds rows of the trace, not threads.
    names: list[str]
    args: list[Args]


@dataclass
class Arrows:
    pid: int
    category: str
    name: str
    ids: list[int]
    from_row: Ints
    leaves: Ints
    to_row: Ints
    arrives: Ints


@dataclass
class WaiterCounts:
    pid: int
    times: Ints
    counts: Ints


@dataclass
class Metadata:
    pid: events.Pid
    row: int | str
    name: str
    args: Args
    time: int | None = None


Drawn = Slices | Arrows | WaiterCounts | Metadata
# Such a function returns the names and the arguments for a range of a table's rows.
_Describe = Callable[[slice], tuple[list[str], list[Args]]]


def culprit(site: Site) -> str:
    collecting = "gc" if site.pause else f"gc, generation {site.generation}"
    doing = collecting if site.cause == "gc" else site.native_call
    place = site.frame.place if site.frame else ""
    return f"{place} ({doing})" if place and doing else place or doing or "unknown"


def details_of(site: Site) -> Args:
    frames = list(site.stack[:_FRAMES_SHOWN])
    if site.frame is not None and site.frame not in frames:
        frames.append(site.frame)
    details = {
        "culprit": culprit(site),
        "role": site.pause,
        "cause": site.cause,
        "syscall": site.syscall,
        "stack": " < ".join(f"{frame.function} ({frame.place})" for frame in frames),
        "native": " < ".join(frame.function for frame in site.native[-_FRAMES_SHOWN:]),
    }
    return {key: value for key, value in details.items() if value}


def numbers_as_text(owner: Ints, count: int, *columns: Ints) -> list[str]:
    """Returns one text for each of `count` owners, which lists the numbers in that owner's rows.

    `owner` must be sorted.
    """
    numbers = np.stack(columns, axis=1).ravel().tolist()
    bounds = (np.searchsorted(owner, np.arange(count + 1)) * len(columns)).tolist()
    lists = [numbers[first:last] for first, last in itertools.pairwise(bounds)]
    # msgspec writes numbers far faster than Python does.
    text = msgspec.json.encode(lists).decode()[2:-2].replace(",", " ")
    return text.split("] [") if count else []


def main_sites_of(owner: Ints, site: Ints, weight: Ints, count: int) -> Ints:
    """Returns the site with the most weight for each of `count` owners."""
    first, same = group(owner, site)
    ranked = first[np.lexsort((-sum_by(same, weight, len(first)), owner[first]))]
    ranked = ranked[run_starts(owner[ranked])]
    result = np.zeros(count, np.int64)
    result[owner[ranked]] = site[ranked]
    return result


class Canvas:
    def __init__(self, process: Process, pid: int) -> None:
        self._process = process
        self._pid = pid
        self._tids = np.array([thread.tid for thread in process.threads], np.int64)

    def _row_names(self, threads: Ints, rows: Ints, title: str) -> Iterator[Metadata]:
        for index in threads.tolist():
            thread = self._process.threads[index]
            row = int(rows[index])
            time = self._process.start
            # Perfetto before v53 ignores the sort index, so the name has to say whose row it is.
            yield Metadata(self._pid, row, "thread_name", {"name": f"{thread.name} {title}"}, time)
            yield Metadata(self._pid, row, "thread_sort_index", {"sort_index": thread.tid}, time)

    def _slices(
        self, category: str, spans: Spans, rows: Ints, describe: _Describe
    ) -> Iterator[Slices]:
        for first in range(0, len(spans), _BATCH):
            some = slice(first, first + _BATCH)
            placed = Spans(rows[spans.thread[some]], spans.start[some], spans.end[some])
            yield Slices(self._pid, category, placed, *describe(some))

    def _on_own_rows(
        self, category: str, spans: Spans, first_row: int, title: str, describe: _Describe
    ) -> Iterator[Drawn]:
        rows = first_row + self._tids
        yield from self._row_names(np.flatnonzero(np.bincount(spans.thread)), rows, title)
        yield from self._slices(category, spans, rows, describe)

    def _args(self, spans: Spans, some: slice, **columns: Ints) -> list[Args]:
        args = [{"tid": tid} for tid in self._tids[spans.thread[some]].tolist()]
        for key, column in columns.items():
            for one, value in zip(args, column[some].tolist(), strict=True):
                one[key] = value
        return args


def tuples(*columns: Any) -> Iterator[tuple[int, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)
