"""Collects events into columns while a file is read, before its base time is known."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from gilmon.model import Ints
from gilmon.traces.events import Event, nanoseconds

Key = TypeVar("Key", bound=Hashable)
Args = TypeVar("Args")


def _array(values: list[int] | list[float], code: str) -> Any:
    """Packing a list takes half the time that numpy needs to convert it."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


def integers(values: list[int]) -> Ints:
    return _array(values, "q").view(np.int64)  # type: ignore[no-any-return]


class Numbering(Generic[Key]):
    """Numbers things in the order in which they are first seen."""

    def __init__(self) -> None:
        self._numbers: dict[Key, int] = defaultdict(itertools.count().__next__)

    def number(self, key: Key) -> int:
        return self._numbers[key]

    def of(self, keys: Iterable[Key]) -> Ints:
        return integers(list(map(self._numbers.__getitem__, keys)))

    def of_rows(self: "Numbering[Any]", *columns: list[Any]) -> Ints:
        """For keys that are tuples. Traces come sorted by thread, so most batches have just one."""
        count = len(columns[0])
        if count and all(column.count(column[0]) == count for column in columns):
            return np.full(count, self.number(tuple(column[0] for column in columns)))
        return self.of(zip(*columns, strict=True))

    def in_order(self) -> list[Key]:
        return list(self._numbers)


def lanes_of(events: list[Event]) -> tuple[list[int | str], list[int | str]]:
    return [event.pid for event in events], [event.tid for event in events]


def times_of(events: list[Event]) -> tuple[Ints, Ints]:
    start = nanoseconds(_array([event.ts for event in events], "d"))
    duration = nanoseconds(_array([event.dur for event in events], "d"))
    return start, start + np.clip(duration, 0, 10**17)


def args_decoder(kind: type[Args]) -> Callable[[list[Event]], list[Args]]:
    """Decodes the arguments of many events at once. Odd ones get the defaults."""
    many = msgspec.json.Decoder(list[kind], strict=False)  # type: ignore[valid-type]
    one = msgspec.json.Decoder(kind, strict=False)

    def lenient(event: Event) -> Args:
        try:
            return one.decode(event.args)
        except msgspec.ValidationError:
            return kind()

    def decode(events: list[Event]) -> list[Args]:
        try:
            return many.decode(b"[%b]" % b",".join([event.args for event in events]))
        except msgspec.ValidationError:
            return [lenient(event) for event in events]

    return decode
