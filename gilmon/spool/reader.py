"""Reads one process's spool in batches, in order of time. The file may still be growing."""

import heapq
import mmap
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt

from gilmon.errors import UnreadableError
from gilmon.model import GRID_NS, Ints, Table
from gilmon.spool import layout
from gilmon.spool.layout import Chunk
from gilmon.spool.notes import Notes, Process

# A batch is large enough to hold most recordings whole, and small enough for the CPU's cache.
BATCH_BYTES = 1 << 20

_FILE_HEADER_BYTES = len(layout.MAGIC) + 2
_CHUNK_HEADER = struct.Struct("<II")
_RECORDS = {
    Chunk.SAMPLES: np.dtype(
        [
            ("ticks", "<i8"),
            ("tid", "<u4"),
            ("stack", "<u4"),
            ("native", "<u4"),
            ("instruction", "<u2"),
            ("kind", "u1"),
            ("signs", "u1"),
        ]
    ),
    Chunk.MARKS: np.dtype([("ticks", "<i8"), ("tid_and_kind", "<u4"), ("value", "<u4")]),
    Chunk.BLOCKS: np.dtype(
        [("ticks", "<i8"), ("began", "<i8")]
        + [(name, "<u4") for name in ("tid", "waker", "stack", "lag")]
    ),
    Chunk.PAUSES: np.dtype(
        [(name, "<i8") for name in ("ticks", "began", "spent", "spun", "lag")]
        + [(name, "<u4") for name in ("tid", "culprit", "kind", "is_sighting", "stack", "yields")]
    ),
    Chunk.HEARTBEAT: np.dtype(
        [("ticks", "<i8"), ("monotonic", "<i8"), ("unix", "<i8"), ("dropped", "<i8")]
    ),
}
_TIMED = (Chunk.EVENTS, Chunk.MARKS, Chunk.SAMPLES, Chunk.BLOCKS, Chunk.PAUSES)
_HEARTBEAT_HEADER = _CHUNK_HEADER.pack(Chunk.HEARTBEAT, _RECORDS[Chunk.HEARTBEAT].itemsize)
# Among the events, this word stands for a gap.
_GAP_WORD = struct.pack("<I", layout.GAP)
# A file system leaves zeros where it has lost a block.
_HOLE = bytes(16)
_CENTURY_NS = 100 * 365 * 86400 * 10**9
# A wait that is still open at some time may have begun this much earlier.
_LEAD_IN_NS = 10**9


class EmptyError(UnreadableError):
    """The process ended before it had written anything."""


@dataclass(frozen=True)
class Events(Table):
    """No two events have the same time."""

    time: Ints
    tid: Ints
    kind: Ints


@dataclass(frozen=True)
class Marks(Table):
    time: Ints
    tid: Ints
    kind: Ints
    value: Ints

    def of_kind(self, *kinds: layout.Mark) -> "Marks":
        return self[np.isin(self.kind, kinds)] if len(self) else self


@dataclass(frozen=True)
class Samples(Table):
    time: Ints
    tid: Ints
    kind: Ints
    stack: Ints
    native: Ints
    instruction: Ints
    signs: Ints


@dataclass(frozen=True)
class BlockRecords(Table):
    time: Ints  # This is when the block ended, if it has ended.
    began: Ints
    woken: Ints
    tid: Ints
    waker: Ints
    stack: Ints


@dataclass(frozen=True)
class PauseRecords(Table):
    time: Ints  # This is when the pause ended, or when it was sighted.
    began: Ints
    # A pause and its sightings have the same `tid` and `identity`. The identity grows from one
    # pause to the next.
    identity: Ints
    spent: Ints  # This is less than the record's length where brief pauses were joined.
    spun: Ints
    lag: Ints
    tid: Ints
    culprit: Ints
    kind: Ints
    is_sighting: Ints
    stack: Ints
    yields: Ints


@dataclass
class Batch:
    """Holds all that happened after the previous batch and up to `until`, in order of time."""

    until: int
    events: Events
    marks: Marks
    samples: Samples
    blocks: BlockRecords
    pauses: PauseRecords


class _UnreadChunk(NamedTuple):
    earliest_ticks: int
    part: int
    offset: int
    size: int  # The size is zero for a gap that stands for damaged data.
    kind: int


class Clock:
    """Maps ticks to Unix time through the heartbeats.

    It follows the monotonic clock, so a step of the wall clock cannot reorder events.
    """

    def __init__(self, heartbeats: npt.NDArray[Any], like: "Clock | None") -> None:
        """Makes the clock agree with the one that it is `like`, which is the first process's.

        The processes of a recording must agree even if the wall clock changed between their starts.
        """
        self._first_ticks = int(heartbeats["ticks"][0])
        # The offsets say how far Unix time is ahead of the monotonic clock: `offset` as this clock
        # assumes it, and `last_offset` as it was at the last heartbeat.
        self.offset = int(heartbeats["unix"][0]) - int(heartbeats["monotonic"][0])
        self.last_offset = int(heartbeats["unix"][-1]) - int(heartbeats["monotonic"][-1])
        start = int(heartbeats["unix"][0])
        if like is not None and 0 < start - self.offset + like.offset < _CENTURY_NS:
            start = start - self.offset + like.offset
            self.offset = like.offset
        self.start = start // GRID_NS * GRID_NS
        ticks = np.maximum.accumulate(heartbeats["ticks"] - self._first_ticks).astype(np.float64)
        elapsed = heartbeats["monotonic"] - heartbeats["monotonic"][0]
        elapsed = np.maximum.accumulate(np.clip(elapsed, 0, _CENTURY_NS)).astype(np.float64)
        self.end = self.start + int(elapsed[-1]) // GRID_NS * GRID_NS
        self._ticks = ticks
        self._elapsed = elapsed / GRID_NS

    def times(self, ticks: Any) -> Ints:
        if not (ticks := np.asarray(ticks)).size:
            return np.zeros(0, np.int64)
        steps = np.interp(ticks - self._first_ticks, self._ticks, self._elapsed)
        return np.asarray(steps).astype(np.int64) * GRID_NS + self.start

    def time(self, ticks: int) -> int:
        return int(self.times(ticks))


class Spool:
    """Keeps the notes, the clock and an index of the other chunks. Damaged data reads as a gap."""

    def __init__(self, path: Path, like: Clock | None = None) -> None:
        self.path = path
        self.notes = Notes()
        self._like = like
        self._parts = [part for part in (Path(f"{path}.old"), path) if part.is_file()] or [path]
        # A spool is cut off if its last bytes are not a whole chunk.
        self.is_cut_off = False
        # A spool is behind if the disk refused the last write.
        self.is_behind = Path(f"{path}.behind").exists()
        self._indexed_bytes = [0] * len(self._parts)
        self._heartbeats = bytearray()
        self._unread: list[_UnreadChunk] = []  # The list is a heap.
        self._latest_ticks = dict.fromkeys((Chunk.EVENTS, Chunk.MARKS), 0)
        self._latest_time = 0
        self._read_ahead = Batch(
            0,
            Events.empty(),
            Marks.empty(),
            Samples.empty(),
            BlockRecords.empty(),
            PauseRecords.empty(),
        )
        self._unknown: set[str] = set()
        self.catch_up()

    @property
    def unknown_kinds(self) -> list[str]:
        """Returns the kinds of record that were skipped so far as unknown, such as "chunk 9"."""
        return sorted(self._unknown | {f"note {kind}" for kind in self.notes.unknown_kinds})

    def catch_up(self) -> None:
        """Takes in what has been appended to the file."""
        for part, path in enumerate(self._parts):
            with path.open("rb") as file:
                self._index(part, file)
        heartbeats = np.frombuffer(bytes(self._heartbeats), _RECORDS[Chunk.HEARTBEAT])
        if not len(heartbeats):
            raise EmptyError(self.path, "the recording ended before its first event")
        identity = self.notes.last(Process)
        if identity is None or not 0 < heartbeats["unix"][0] < _CENTURY_NS:
            raise UnreadableError(self.path, "its beginning is damaged")
        self.identity = identity
        self.clock = Clock(heartbeats, self._like)
        self.dropped = max(int(heartbeats["dropped"][-1]) - int(heartbeats["dropped"][0]), 0)

    def _index(self, part: int, file: BinaryIO) -> None:
        header = file.read(_FILE_HEADER_BYTES)
        if not header:
            return  # The file has only just been created.
        if not header.startswith(layout.MAGIC):
            raise UnreadableError(self._parts[part], "it is not a gilmon recording")
        if int.from_bytes(header[-2:], "little") > layout.VERSION:
            raise UnreadableError(self._parts[part], "a newer gilmon recorded it; upgrade gilmon")
        offset = self._indexed_bytes[part] or _FILE_HEADER_BYTES
        file_size = os.fstat(file.fileno()).st_size
        # These chunks wait for the next heartbeat, against which their times are checked.
        unchecked: list[_UnreadChunk] = []
        while offset + _CHUNK_HEADER.size <= file_size:
            file.seek(offset)
            kind, size = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            data_at = offset + _CHUNK_HEADER.size
            if not _is_valid_header(kind, size) or data_at + size > file_size:
                if (resumed := _next_heartbeat(file, offset + 1)) is None:
                    break
                self._queue_chunks([*unchecked, _UnreadChunk(0, part, offset, 0, Chunk.EVENTS)])
                offset = resumed
                unchecked = []
                continue
            if size > layout.MAX_CHUNK_BYTES:
                reason = f"it has a chunk of over {layout.MAX_CHUNK_BYTES >> 20} MiB"
                raise UnreadableError(self._parts[part], reason)
            if kind == Chunk.NOTES:
                self.notes.add(file.read(size))
            elif kind == Chunk.HEARTBEAT:
                self._heartbeats += file.read(size)
                self._queue_chunks(unchecked, self._last_heartbeat_ticks())
                unchecked = []
            elif kind in _TIMED:
                unchecked.append(
                    _UnreadChunk(_earliest_ticks(kind, size, file), part, data_at, size, kind)
                )
            else:
                self._unknown.add(f"chunk {kind}")
            offset = data_at + size
        self.is_cut_off = offset < file_size
        if self.is_cut_off and part < len(self._parts) - 1:
            unchecked.append(_UnreadChunk(0, part, offset, 0, Chunk.EVENTS))
            offset = file_size
        self._queue_chunks(unchecked)
        self._indexed_bytes[part] = offset

    def _queue_chunks(self, chunks: list[_UnreadChunk], latest_ticks: int = 2**62) -> None:
        for chunk in chunks:
            earliest = chunk.earliest_ticks
            size = chunk.size
            if chunk.kind == Chunk.EVENTS and earliest > latest_ticks:
                earliest = size = 0
            # Events and marks are written under a lock, so their order is more reliable than their
            # times.
            if chunk.kind in self._latest_ticks:
                kind = Chunk(chunk.kind)
                earliest = self._latest_ticks[kind] = max(self._latest_ticks[kind], earliest)
            heapq.heappush(self._unread, chunk._replace(earliest_ticks=earliest, size=size))

    def _last_heartbeat_ticks(self) -> int:
        record = _RECORDS[Chunk.HEARTBEAT]
        last = bytes(self._heartbeats[-record.itemsize :])
        return int(np.frombuffer(last, record)["ticks"].max(initial=0))

    def skip_events_before(self, time: int) -> None:
        """Skips the events before this time, except those that can still affect it."""
        events = sorted(chunk for chunk in self._unread if chunk.kind == Chunk.EVENTS)
        begins = self.clock.times([chunk.earliest_ticks for chunk in events])
        first = max(int(np.searchsorted(begins, time - _LEAD_IN_NS)) - 2, 0)
        others = [chunk for chunk in self._unread if chunk.kind != Chunk.EVENTS]
        self._unread = sorted(others + events[first:])

    def unread_bytes(self) -> int:
        return sum(chunk.size for chunk in self._unread)

    def batches(self, until: int) -> Iterator[tuple[Batch, int]]:
        """Continues where the last call ended. Yields each batch with the bytes read for it."""
        complete = 0
        while complete < until:
            chunks = []
            size = 0
            while size < BATCH_BYTES and self._complete_until(until) < until:
                chunks.append(heapq.heappop(self._unread))
                size += chunks[-1].size
            complete = self._complete_until(until)
            yield self._batch(chunks, complete), size

    def _complete_until(self, limit: int) -> int:
        if not self._unread:
            return limit
        return min(self.clock.time(self._unread[0].earliest_ticks) - GRID_NS, limit)

    def _batch(self, chunks: list[_UnreadChunk], until: int) -> Batch:
        data: dict[int, list[bytes]] = {kind: [] for kind in _TIMED}
        for part, path in enumerate(self._parts):
            with path.open("rb") as file:
                for chunk in (chunk for chunk in chunks if chunk.part == part):
                    data[chunk.kind].append(_read(chunk, file))
        events = Events.join([self._read_ahead.events, self._events(data[Chunk.EVENTS])])
        marks = Marks.join([self._read_ahead.marks, self._marks(data[Chunk.MARKS])])
        np.maximum.accumulate(marks.time, out=marks.time)
        samples = Samples.join([self._read_ahead.samples, self._samples(data[Chunk.SAMPLES])])
        samples = samples[np.argsort(samples.time, kind="stable")]
        blocks = BlockRecords.join([self._read_ahead.blocks, self._blocks(data[Chunk.BLOCKS])])
        blocks = blocks[np.argsort(blocks.time, kind="stable")]
        pauses = PauseRecords.join([self._read_ahead.pauses, self._pauses(data[Chunk.PAUSES])])
        pauses = pauses[np.argsort(pauses.time, kind="stable")]
        tables = events, marks, samples, blocks, pauses
        e, m, s, b, p = (int(np.searchsorted(table.time, until, "right")) for table in tables)
        self._read_ahead = Batch(0, events[e:], marks[m:], samples[s:], blocks[b:], pauses[p:])
        return Batch(until, events[:e], marks[:m], samples[:s], blocks[:b], pauses[:p])

    def _events(self, chunks: list[bytes]) -> Events:
        if not chunks:
            return Events.empty()
        words = np.frombuffer(b"".join(memoryview(chunk)[8:] for chunk in chunks), "<u4")
        kind = (words & 3).astype(np.int8)
        payload = (words >> 2).astype(np.int64)
        is_event = kind != layout.GAP
        switches = np.flatnonzero(~is_event)
        tids = payload[switches]
        is_event[switches[tids == 0]] = True
        payload[switches] = 0
        # A chunk's first word takes up the step from the end of the chunk before to its base.
        firsts = np.cumsum([0, *(len(chunk) // 4 - 2 for chunk in chunks[:-1])])
        bases = np.array([int.from_bytes(chunk[:8], "little") % 2**62 for chunk in chunks])
        payload[firsts] += bases - np.append(0, (bases + np.add.reduceat(payload, firsts))[:-1])
        rows = np.flatnonzero(is_event)
        time = _strictly_increasing(self.clock.times(np.cumsum(payload)[rows]), self._latest_time)
        self._latest_time = int(time[-1]) if len(time) else self._latest_time
        tid = np.repeat(np.append(0, tids), np.diff(switches, prepend=0, append=len(kind)))
        return Events(time, tid[rows], kind[rows])

    def _marks(self, chunks: list[bytes]) -> Marks:
        records = np.frombuffer(b"".join(chunks), _RECORDS[Chunk.MARKS])
        time = self.clock.times(records["ticks"])
        packed = records["tid_and_kind"]
        marks = Marks.of(time, packed >> 8, packed & 255, records["value"])
        return marks[self._are_known("mark", marks.kind, max(layout.Mark))]

    def _samples(self, chunks: list[bytes]) -> Samples:
        records = np.frombuffer(b"".join(chunks), _RECORDS[Chunk.SAMPLES])
        names = "tid", "kind", "stack", "native", "instruction", "signs"
        columns = (records[name] for name in names)
        samples = Samples.of(self.clock.times(records["ticks"]), *columns)
        return samples[self._are_known("sample", samples.kind, layout.AWAITED_ASLEEP)]

    def _blocks(self, chunks: list[bytes]) -> BlockRecords:
        records = np.frombuffer(b"".join(chunks), _RECORDS[Chunk.BLOCKS])
        ticks = records["ticks"], records["began"], records["ticks"] - records["lag"]
        ids = (records[name] for name in ("tid", "waker", "stack"))
        return BlockRecords.of(*map(self.clock.times, ticks), *ids)

    def _pauses(self, chunks: list[bytes]) -> PauseRecords:
        records = np.frombuffer(b"".join(chunks), _RECORDS[Chunk.PAUSES])
        time = self.clock.times(records["ticks"])
        began = self.clock.times(records["began"])
        names = "spent", "spun", "lag"
        lengths = (time - self.clock.times(records["ticks"] - records[name]) for name in names)
        ids = (
            records[name] for name in ("tid", "culprit", "kind", "is_sighting", "stack", "yields")
        )
        pauses = PauseRecords.of(time, began, records["began"], *lengths, *ids)
        return pauses[self._are_known("pause", pauses.kind, max(layout.PauseKind))]

    def _are_known(self, what: str, kinds: Ints, highest: int) -> npt.NDArray[np.bool_]:
        self._unknown.update(f"{what} {kind}" for kind in set(kinds[kinds > highest].tolist()))
        return kinds <= highest


def _next_heartbeat(file: BinaryIO, offset: int) -> int | None:
    """Returns the offset of the next heartbeat, where reading resumes after damage, or None."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        found = data.find(_HEARTBEAT_HEADER, offset)
    return found if found >= 0 else None


def _earliest_ticks(kind: int, size: int, file: BinaryIO) -> int:
    if kind in (Chunk.EVENTS, Chunk.MARKS):
        return int.from_bytes(file.read(8), "little") % 2**62
    return int(np.frombuffer(file.read(size), _RECORDS[Chunk(kind)])["ticks"].min())


def _read(chunk: _UnreadChunk, file: BinaryIO) -> bytes:
    if not chunk.size:
        return struct.pack("<Q", chunk.earliest_ticks) + _GAP_WORD
    file.seek(chunk.offset)
    data = file.read(chunk.size)
    if chunk.kind == Chunk.EVENTS and (hole := data.find(_HOLE, 8)) >= 0:
        return data[: hole // 4 * 4] + _GAP_WORD
    return data


def _is_valid_header(kind: int, size: int) -> bool:
    if kind == Chunk.EVENTS:
        return size > 8 and size % 4 == 0
    record_size = _RECORDS[Chunk(kind)].itemsize if kind in _RECORDS else 1
    return 0 < kind <= layout.LAST_CHUNK_KIND and size > 0 and size % record_size == 0


def _strictly_increasing(time: Ints, after: int) -> Ints:
    ramp = np.arange(GRID_NS, (len(time) + 1) * GRID_NS, GRID_NS)
    time -= ramp
    time[:1] = np.maximum(time[:1], after)
    return np.maximum.accumulate(time, out=time) + ramp
