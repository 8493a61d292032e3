"""Collects events into columns while a file is read, before its base time is known."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from gilmon.formats.events import Event, nanoseconds
from gilmon.model import Ints, Spans

Key = TypeVar("Key", bound=Hashable)
Args = TypeVar("Args")
_LANE, _TS, _DUR, _ARGS = attrgetter("pid", "tid"), *map(attrgetter, ("ts", "dur", "args"))


class Numbering(Generic[Key]):
    """Numbers things in the order in which they are first seen."""

    def __init__(self) -> None:
        self._numbers: dict[Key, int] = defaultdict(itertools.count().__next__)

    def number(self, key: Key) -> int:
        return self._numbers[key]

    def of(self, keys: Iterable[Key]) -> Ints:
        return np.fromiter(map(self._numbers.__getitem__, keys), np.int64)

    def in_order(self) -> list[Key]:
        return list(self._numbers)


def spans_of(events: list[Event], lanes: Numbering[Any], label: Any = 0, value: Any = 0) -> Spans:
    start = nanoseconds(np.fromiter(map(_TS, events), np.float64, len(events)))
    duration = nanoseconds(np.fromiter(map(_DUR, events), np.float64, len(events)))
    end = start + np.clip(duration, 0, 10**17)
    return Spans.of(lanes.of(map(_LANE, events)), start, end, label, value)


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
            return many.decode(b"[%b]" % b",".join(map(_ARGS, events)))
        except msgspec.ValidationError:
            return [lenient(event) for event in events]

    return decode
