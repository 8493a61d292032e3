"""Chrome trace events, the form in which every trace file is read and written."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
import numpy as np

from gilmon.model import Floats, Ints

FORMAT_VERSION = 1

# The categories and metadata events that gilmon adds. docs/formats.md describes them.
GIL, HANDOFF, GC, ACTIVITY, STEP, CALL, WAITERS = OWN_CATEGORIES = (
    "gil",
    "gil_handoff",
    "gil_gc",
    "gil_activity",
    "gil_step",
    "gil_call",
    "gil_waiters",
)
HELD, WAIT = "GIL held", "GIL wait"
PROCESS_EVENT, RANK_EVENT = "gilmon_process", "gilmon_rank"
BASE_KEY, RANK_KEY, SUMMARY_KEY = "baseTimeNanoseconds", "distributedInfo", "gilmonSummary"
# Thread ids from here up are rows of gilmon's; Linux's own end at 2^22.
FIRST_ROW = 1_000_000_000
LAST_ROW = 2**31 - 1

LATEST_US = 4e15
_Rest = Annotated[int, msgspec.Meta(ge=0, lt=1000)]


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: msgspec.Raw = msgspec.Raw(b"{}")
    # The nanoseconds to add to the start and to the end, where `ts` is too large to carry them.
    rest_ns: tuple[_Rest, _Rest] | None = None


@dataclass
class Batch:
    """Successive events, and the same as JSON text separated by commas."""

    text: bytes | bytearray
    events: list[Event]


class EventSource(Protocol):
    path: Path
    # The other top-level keys, and whether the file ends early. Known once the batches are spent.
    header: dict[str, Any]
    truncated: bool

    def batches(self) -> Iterator[Batch]: ...


E = TypeVar("E", bound=Event)
_ANY_EVENTS = msgspec.json.Decoder(float_hook=float)
_RAW_EVENTS = msgspec.json.Decoder(list[msgspec.Raw])


def encode(value: object) -> bytes:
    """Perfetto 52 takes any quote after a backslash for an escaped one, so a source line that is
    continued with a backslash would make it refuse the whole file."""
    return msgspec.json.encode(value).replace(rb"\\", rb"\u005c")


def decode_events(text: bytes | bytearray, kind: type[E]) -> list[E]:
    """Raises msgspec.DecodeError unless `text` is JSON. Oddly typed events are passed over."""
    array = b"".join((b"[", text, b"]"))
    try:
        return msgspec.json.decode(array, type=list[kind], strict=False)  # type: ignore[valid-type]
    except msgspec.ValidationError:
        pass
    events = []
    for raw in _RAW_EVENTS.decode(array):
        with contextlib.suppress(msgspec.ValidationError):
            events.append(msgspec.json.decode(raw, type=kind, strict=False))
    return events


def as_dicts(text: bytes | bytearray) -> list[dict[str, Any]]:
    """The events of a batch with all their keys."""
    return [
        event
        for event in _ANY_EVENTS.decode(b"".join((b"[", text, b"]")))
        if isinstance(event, dict)
    ]


def nanoseconds(microseconds: Floats) -> Ints:
    """Exact also for microseconds since 1970, which overflow a double's digits as nanoseconds."""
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
    """A base time for events that came with none."""
    return unix_ns - unix_ns % (86400 * 10**9)


def lane_id(value: int | str) -> int | str:
    """Traces of 2021 write numeric ids as strings."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else value
