"""Reads the chunks of one process's spool."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from gilmon.errors import UnreadableError
from gilmon.model import GRID_NS, Ints
from gilmon.spool import layout
from gilmon.spool.layout import Chunk
from gilmon.spool.notes import Notes

Records = npt.NDArray[Any]

_CHUNK_HEADER = struct.Struct("<II")
_RECORDS = {
    Chunk.SAMPLES: np.dtype(
        [
            ("ticks", "<i8"),
            ("tid", "<u4"),
            ("stack", "<u4"),
            ("native", "<u4"),
            ("instruction", "<u2"),
            ("kind", "<u2"),
        ]
    ),
    Chunk.MARKS: np.dtype([("ticks", "<i8"), ("tid_and_kind", "<u4"), ("value", "<u4")]),
    Chunk.HEARTBEAT: np.dtype(
        [("ticks", "<i8"), ("monotonic", "<i8"), ("unix", "<i8"), ("dropped", "<i8")]
    ),
}
_BLOCK_BYTES = 1 << 20
_CENTURY_NS = 100 * 365 * 86400 * 10**9


@dataclass
class Events:
    time: Ints
    kind: Ints
    tid: Ints


@dataclass
class _EventChunk:
    path: Path
    offset: int
    size: int
    base_ticks: int


class Clock:
    """Maps ticks to Unix time through the heartbeats.

    It follows the monotonic clock, so a step of the wall clock cannot reorder events.
    """

    def __init__(self, heartbeats: Records) -> None:
        self._first_ticks = int(heartbeats["ticks"][0])
        self.start = int(heartbeats["unix"][0]) // GRID_NS * GRID_NS
        ticks = np.maximum.accumulate(heartbeats["ticks"] - self._first_ticks).astype(np.float64)
        elapsed = heartbeats["monotonic"] - heartbeats["monotonic"][0]
        elapsed = np.maximum.accumulate(np.clip(elapsed, 0, _CENTURY_NS)).astype(np.float64)
        self.end = self.start + int(elapsed[-1]) // GRID_NS * GRID_NS
        self._ticks, self._elapsed = ticks, elapsed / GRID_NS

    def times(self, ticks: Any) -> Ints:
        steps = np.interp(np.asarray(ticks) - self._first_ticks, self._ticks, self._elapsed)
        return np.asarray(steps).astype(np.int64) * GRID_NS + self.start

    def time(self, ticks: int) -> int:
        return int(self.times(ticks))


class Spool:
    """Reads up to the first chunk that is cut short or damaged."""

    def __init__(self, path: Path) -> None:
        self.notes = Notes()
        self._event_chunks: list[_EventChunk] = []
        self._records = {kind: bytearray() for kind in _RECORDS}
        earlier = Path(f"{path}.old")
        for part in (earlier, path) if earlier.exists() else (path,):
            with part.open("rb") as file:
                self._index(part, file)
        self.samples, self.marks, heartbeats = (
            np.frombuffer(self._records[kind], dtype) for kind, dtype in _RECORDS.items()
        )
        if not len(heartbeats) or not 0 < heartbeats["unix"][0] < _CENTURY_NS:
            raise UnreadableError(path, "the recording ended before its first event")
        self.clock = Clock(heartbeats)
        self.dropped = max(int(heartbeats["dropped"][-1]) - int(heartbeats["dropped"][0]), 0)

    def _index(self, path: Path, file: BinaryIO) -> None:
        header = file.read(len(layout.MAGIC) + 2)
        if not header.startswith(layout.MAGIC):
            raise UnreadableError(path, "it is not a gilmon recording")
        if int.from_bytes(header[-2:], "little") > layout.VERSION:
            raise UnreadableError(path, "a newer gilmon recorded it; upgrade gilmon")
        offset, file_size = len(header), os.fstat(file.fileno()).st_size
        while offset + _CHUNK_HEADER.size <= file_size:
            kind, size = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            offset += _CHUNK_HEADER.size
            if size == 0 or offset + size > file_size:
                return
            if kind == Chunk.NOTES:
                self.notes.add(file.read(size))
            elif kind in _RECORDS and size % _RECORDS[kind].itemsize == 0:
                self._records[kind] += file.read(size)
            elif kind == Chunk.EVENTS and size > 8 and size % 4 == 0:
                base = int.from_bytes(file.read(8), "little") % 2**62
                self._event_chunks.append(_EventChunk(path, offset + 8, size - 8, base))
            else:
                return
            offset = file.seek(offset + size)

    def event_chunks(self, start: int, end: int) -> list[_EventChunk]:
        """The chunks that can bear on this time."""
        chunks = self._event_chunks
        begins = np.maximum.accumulate(self.clock.times([chunk.base_ticks for chunk in chunks]))
        # A wait that is still open at `start` may have begun some chunks earlier.
        first = max(int(np.searchsorted(begins, start - 10**9)) - 2, 0)
        return chunks[first : int(np.searchsorted(begins, end, "right"))]

    def event_blocks(self, chunks: list[_EventChunk]) -> Iterator[Events]:
        """The events in order, a block at a time so that memory does not grow with the spool."""
        block: list[_EventChunk] = []
        size = 0
        for chunk in chunks:
            if block and (size >= _BLOCK_BYTES or chunk.path != block[0].path):
                yield self._decode(block)
                block, size = [], 0
            block.append(chunk)
            size += chunk.size
        if block:
            yield self._decode(block)

    def _decode(self, chunks: list[_EventChunk]) -> Events:
        data = bytearray()
        with chunks[0].path.open("rb") as file:
            for chunk in chunks:
                file.seek(chunk.offset)
                data += file.read(chunk.size)
        words = np.frombuffer(data, "<u4").astype(np.int64)
        kind, payload = words & 3, words >> 2
        is_switch = kind == layout.GAP
        switches = np.flatnonzero(is_switch)
        tid = np.repeat(
            np.append(0, payload[switches]), np.diff(switches, prepend=0, append=len(kind))
        )
        elapsed = np.cumsum(np.where(is_switch, 0, payload))
        lengths = np.array([chunk.size // 4 for chunk in chunks])
        bases = (
            np.array([chunk.base_ticks for chunk in chunks]) - elapsed[np.cumsum(lengths) - lengths]
        )
        keep = ~is_switch | (payload == 0)
        ticks = (elapsed + np.repeat(bases, lengths))[keep]
        return Events(self.clock.times(ticks), kind[keep], tid[keep])
