"""Defines what the trace formats share: events in Chrome's form, and gilmon's names in them."""

from collections.abc import Iterator
from pathlib import Path
from struct import pack
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
import numpy as np

from gilmon.model import Floats, Ints

FORMAT_VERSION = 2

# gilmon adds these categories and metadata events. docs/formats.md describes them.
GIL = "gil"
FOLDED = "gil_folded"
HANDOFF = "gil_handoff"
GC = "gil_gc"
ACTIVITY = "gil_activity"
STEP = "gil_step"
CALL = "gil_call"
WAITERS = "gil_waiters"
BLOCKED = "gil_blocked"
WAKE = "gil_wake"
PAUSE = "gil_pause"
PAUSING = "gil_pausing"
FREEZE = "gil_freeze"
OWN_CATEGORIES = (
    GIL, FOLDED, HANDOFF, GC, ACTIVITY, STEP, CALL, WAITERS, BLOCKED, WAKE, PAUSE, PAUSING, FREEZE,
)  # fmt: skip

HELD = "GIL held"
WAIT = "GIL wait"
PROCESS_EVENT = "gilmon_process"
RANK_EVENT = "gilmon_rank"
BASE_KEY = "baseTimeNanoseconds"
RANK_KEY = "distributedInfo"
SUMMARY_KEY = "gilmonSummary"
CHECKSUM_KEY = "gilmonChecksum"
# Thread ids from here up are rows of gilmon's; Linux's own end at 2^22.
FIRST_ROW = 1_000_000_000
LAST_ROW = 2**31 - 1

LATEST_US = 4e15
_Rest = Annotated[int, msgspec.Meta(ge=0, lt=1000)]
Pid = int | str
# An event keeps all its keys in this form while it passes from one file to another.
EventDict = dict[str, Any]
A = TypeVar("A")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    # The arguments are in whatever form their source keeps them. `EventSource.arguments` reads
    # them.
    args: Any = None
    # Where `ts` is too large to carry nanoseconds, these are added to the start and to the end.
    rest_ns: tuple[_Rest, _Rest] | None = None


class EventSource(Protocol):
    path: Path
    # `header` has the other top-level keys, and `truncated` says whether the file ends early. Both
    # are known only once the file has been read.
    header: dict[str, Any]
    truncated: bool

    def batches(self) -> Iterator[list[Event]]:
        """Yields the events, and skips those whose fields have unexpected types."""

    def whole_events(self) -> Iterator[list[EventDict]]: ...

    def arguments(self, events: list[Event], /, kind: type[A]) -> list[A]:
        """Decodes the events' arguments. Raises msgspec.ValidationError if any do not fit."""


def lenient_arguments(source: EventSource, events: list[Event], kind: type[A]) -> list[A]:
    """Decodes the events' arguments, and gives the defaults to those that do not fit `kind`."""
    try:
        return source.arguments(events, kind)
    except msgspec.ValidationError:
        if len(events) == 1:
            return [kind()]
    return [args for event in events for args in lenient_arguments(source, [event], kind)]


def lanes_of(events: list[Event]) -> tuple[list[int | str], list[int | str]]:
    return [event.pid for event in events], [event.tid for event in events]


def times_of(events: list[Event]) -> tuple[Ints, Ints]:
    # Packing a list takes half the time that numpy needs to convert it.
    start, duration = (
        nanoseconds(np.frombuffer(pack(f"{len(values)}d", *values)))
        for values in ([event.ts for event in events], [event.dur for event in events])
    )
    return start, start + np.clip(duration, 0, 10**17)


def nanoseconds(microseconds: Floats) -> Ints:
    """Converts exactly even microseconds since 1970, whose nanoseconds do not fit in a double."""
    if not (abs(microseconds) < LATEST_US).all():
        microseconds = np.clip(np.nan_to_num(microseconds), -LATEST_US, LATEST_US)
    whole = np.floor(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64)


def base_time(header: dict[str, Any]) -> int:
    base = header.get(BASE_KEY, 0)
    if isinstance(base, str) and base.isdecimal() and len(base) < 20:
        base = int(base)
    return int(base) if isinstance(base, int | float) and 0 <= base < LATEST_US * 1000 else 0


def start_of_day(unix_ns: int) -> int:
    """Returns the start of the day, which serves as the base time of events that came with none."""
    return unix_ns - unix_ns % (86400 * 10**9)


def lane_id(value: int | str) -> int | str:
    """Returns a numeric id as a number, because traces of 2021 write such ids as strings."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else value
