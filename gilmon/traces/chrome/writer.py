"""Writes Chrome JSON, plain or gzipped, in one pass."""

import contextlib
import gzip
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gilmon.model import Ints
from gilmon.traces import events, stored_summary
from gilmon.traces.canvas import Arrows, Metadata, Slices, WaiterCounts
from gilmon.traces.earlier_runs import KEEP_KEY
from gilmon.traces.parts import Part, UnchangedFile

# This far from the base, a double resolves only whole microseconds reliably.
_COARSE_NS = 2**43 * 1000
_ENCODER = msgspec.json.Encoder()


class _Slice(msgspec.Struct, gc=False, omit_defaults=True, tag_field="ph", tag="X"):
    cat: str
    pid: int
    tid: int
    ts: float
    dur: float
    name: str
    args: dict[str, Any]
    rest_ns: list[int] | None = None


def write_json(
    path: Path, name: str, header: dict[str, Any], parts: Iterable[Part], summary: bytes
) -> None:
    """Writes the trace to `path`. `name` is the name that the file will have in the end."""
    with contextlib.ExitStack() as stack:
        file: io.BufferedIOBase = stack.enter_context(path.open("wb"))
        if name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=2, fileobj=file))
        others = {key: value for key, value in header.items() if key != KEEP_KEY}
        first = _member(KEEP_KEY, header[KEEP_KEY]) if KEEP_KEY in header else b""
        file.writelines(stored_summary.with_summary(first, _members(others, parts), summary, name))


def _member(key: str, value: object) -> bytes:
    return f"{json.dumps(key)}: {json.dumps(value)},\n".encode()


def _members(header: dict[str, Any], parts: Iterable[Part]) -> Iterator[bytes]:
    """Yields the text between the file's outer braces."""
    for key, value in header.items():
        yield _member(key, value)
    yield b'"traceEvents": ['
    separator = b"\n"
    base_ns = events.base_time(header)
    for part in parts:
        begun = False
        for piece in _text(part, base_ns):
            if not begun and piece.strip():
                yield separator
                begun = True
                separator = b",\n"
            yield piece
    yield b"\n]"


def _text(part: Part, base_ns: int) -> Iterable[bytes]:
    if isinstance(part, UnchangedFile):
        return part.text()
    lines = _ENCODER.encode_lines(part if isinstance(part, list) else _events(part, base_ns))
    # Perfetto 52 takes any quote after a backslash for an escaped one, so a source line that is
    # continued with a backslash would make it refuse the whole file.
    return [lines[:-1].replace(b"\n", b",\n").replace(rb"\\", rb"\u005c")]


def _events(drawn: Slices | Arrows | WaiterCounts | Metadata, base_ns: int) -> Iterable[object]:
    pid = drawn.pid
    if isinstance(drawn, Slices):
        start, end = drawn.spans.start - base_ns, drawn.spans.end - base_ns
        rests: Iterable[list[int] | None] = repeat(None)
        durations = (end - start) / 1000
        if _is_coarse(start):
            rests = np.stack((start % 1000, end % 1000), axis=1).tolist()
            durations = end // 1000 - start // 1000
        columns = drawn.spans.thread.tolist(), _stamps(start), durations.tolist()
        return map(
            _Slice,
            repeat(drawn.category),
            repeat(drawn.pid),
            *columns,
            drawn.names,
            drawn.args,
            rests,
        )
    if isinstance(drawn, Arrows):
        common = {"cat": drawn.category, "name": drawn.name, "pid": pid}
        ends = (
            (
                {**phase, **common, "id": number, "tid": row, "ts": ts}
                for number, row, ts in zip(
                    drawn.ids, rows.tolist(), _stamps(times - base_ns), strict=True
                )
            )
            for phase, rows, times in (
                ({"ph": "s"}, drawn.from_row, drawn.leaves),
                ({"ph": "f", "bp": "e"}, drawn.to_row, drawn.arrives),
            )
        )
        return chain.from_iterable(zip(*map(list, ends), strict=True))
    if isinstance(drawn, WaiterCounts):
        common = {"ph": "C", "cat": events.WAITERS, "name": "GIL", "pid": pid, "tid": 0}
        counts = zip(_stamps(drawn.times - base_ns), drawn.counts.tolist(), strict=True)
        return ({**common, "ts": ts, "args": {"waiters": count}} for ts, count in counts)
    event: events.EventDict = {
        "ph": "M",
        "name": drawn.name,
        "pid": pid,
        "tid": drawn.row,
        "ts": 0,
        "args": drawn.args,
    }
    if drawn.time is not None:
        time = np.array([drawn.time - base_ns])
        event["ts"] = _stamps(time)[0]
        event |= {"rest_ns": [int(time[0] % 1000), 0]} if _is_coarse(time) else {}
    return [event]


def _is_coarse(nanoseconds: Ints) -> bool:
    return bool(abs(nanoseconds).max(initial=0) >= _COARSE_NS)


def _stamps(nanoseconds: Ints) -> list[float]:
    stamps: list[float] = (
        nanoseconds // 1000 if _is_coarse(nanoseconds) else nanoseconds / 1000
    ).tolist()
    return stamps
