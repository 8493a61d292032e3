"""Reads Chrome JSON a block at a time, so that memory does not grow with the file."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import webencodings

from gilmon.errors import UnreadableError
from gilmon.messages import progress
from gilmon.traces.byte_stream import MAX_PIECE_BYTES, read_blocks
from gilmon.traces.chrome.repair import decode_at, repaired
from gilmon.traces.events import BASE_KEY, RANK_KEY, A, Event, EventDict

_CUT_SEARCH_BYTES = 8 << 10
_MAX_REPAIR_CHARS = 1 << 16
_MAX_REPAIR_ATTEMPTS = 8

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*\{")
_EVENT_END = re.compile(r"\}(?=\s*(?:,\s*\{|\]))")
_SEPARATOR = re.compile(r"[\s,]*")


class _Event(Event, gc=False):
    # The arguments stay undecoded, because most are never looked at.
    args: msgspec.Raw = msgspec.Raw(b"{}")


_EVENTS = msgspec.json.Decoder(list[_Event], strict=False)
_WHOLE_EVENTS = msgspec.json.Decoder(float_hook=float)


class _Batch(NamedTuple):
    """Holds successive events, both decoded and as valid JSON separated by commas."""

    text: bytes
    events: list[Event]


def _decoded(text: bytes) -> _Batch:
    """Raises msgspec.DecodeError unless `text` is JSON."""
    array = b"".join((b"[", text, b"]"))
    events: list[Any] = []
    with contextlib.suppress(msgspec.ValidationError):
        return _Batch(text, _EVENTS.decode(array))  # type: ignore[arg-type]
    for raw in msgspec.json.decode(array, type=list[msgspec.Raw]):
        with contextlib.suppress(msgspec.ValidationError):
            events.append(msgspec.json.decode(raw, type=_Event, strict=False))
    return _Batch(text, events)


def _utf8_blocks(path: Path, advance: Callable[[int], None] = lambda size: None) -> Iterator[bytes]:
    texts, _ = webencodings.iter_decode(read_blocks(path, advance), "utf-8")
    return map(str.encode, texts)


class Share(NamedTuple):
    """Says which of several readers of a file this is.

    All readers cut the file at the same places, and they decode the batches in turn.
    """

    number: int = 0
    readers: int = 1


class UnsharableError(Exception):
    """A cut did not fall between two valid events, and the other readers cannot know that."""


_ONLY_READER = Share()


class JsonTrace:
    def __init__(self, path: Path, share: Share = _ONLY_READER) -> None:
        self.path = path
        self._share = share
        self._cuts = 0
        self.header: dict[str, Any] = {}
        self.truncated = False
        # After a repair, the text of the batches differs from the file's. Without one, `_extent`
        # says where that text lies in the file.
        self._is_repaired = False
        self._extent = (0, 0)
        self._consumed = 0

    def batches(self) -> Iterator[list[Event]]:
        return (batch.events for batch in self._batches())

    def whole_events(self) -> Iterator[list[EventDict]]:
        for batch in self._batches():
            events = _WHOLE_EVENTS.decode(b"[%b]" % batch.text)
            yield [event for event in events if isinstance(event, dict)]

    def arguments(self, events: list[Event], kind: type[A]) -> list[A]:
        text = b"[%b]" % b",".join([event.args for event in events])
        return msgspec.json.decode(text, type=list[kind], strict=False)  # type: ignore[valid-type]

    def text(self) -> Iterator[bytes]:
        """Yields the text of the events, separated by commas, in any number of pieces.

        The file must have been read once already.
        """
        if self._is_repaired:
            for index, batch in enumerate(self._batches()):
                yield b",\n" + batch.text if index else batch.text
            return
        start, end = self._extent
        for block in _utf8_blocks(self.path):
            if start < len(block) and end > 0:
                yield block[max(start, 0) : end]
            start, end = start - len(block), end - len(block)

    def _batches(self) -> Iterator[_Batch]:
        self._consumed = 0
        size = self.path.stat().st_size if self._share.number == 0 else 0
        with progress(f"Reading {self.path.name}", size) as advance:
            try:
                yield from self._parse(_utf8_blocks(self.path, advance))
            except RecursionError:
                raise UnreadableError(self.path, "it is nested too deeply to be a trace") from None

    def _parse(self, blocks: Iterator[bytes]) -> Iterator[_Batch]:
        buffer, in_object = self._read_head(blocks)
        first = self._consumed
        needed = 0
        at_end = False
        closed = False
        while not closed and not at_end:
            block = next(blocks, None)
            at_end = block is None
            buffer += block or b""
            if len(buffer) < needed and not at_end:
                continue
            batch = self._take_valid_events(buffer)
            if batch is not None and at_end:
                yield batch
            if batch is None or at_end:
                batch, closed = self._take_events_one_by_one(buffer, at_end)
            if batch.text:
                yield batch
            self._check_size(buffer)
            # Waiting for the buffer to double keeps a huge event from being parsed again after
            # every block.
            needed = 0 if batch.text else min(2 * len(buffer), MAX_PIECE_BYTES)
        self._extent = first, self._consumed
        self.truncated = not closed
        self._is_repaired |= not closed
        if closed and in_object:
            for block in blocks:
                buffer += block
                self._check_size(buffer)
            self.truncated = not buffer.rstrip().endswith(b"}")
            self._add_keys(b'{"":0' + buffer[1:])

    def _check_size(self, buffer: bytearray) -> None:
        if len(buffer) > MAX_PIECE_BYTES:
            reason = f"it goes on for over {MAX_PIECE_BYTES >> 20} MiB without a trace event"
            raise UnreadableError(self.path, reason)

    def _read_head(self, blocks: Iterator[bytes]) -> tuple[bytearray, bool]:
        """Reads up to the first event. Returns the bytes that are left over, and whether the events
        are inside an object."""
        buffer = bytearray()
        opening = b""
        for block in blocks:
            searched = max(len(buffer) - 64, 0)
            buffer += block
            opening = opening or block.lstrip()[:1]
            if opening == b"[":
                self._drop(buffer, buffer.index(b"[") + 1)
                return buffer, False
            if opening not in (b"", b"{"):
                raise UnreadableError(self.path, "it is not a trace (neither JSON nor Perfetto's)")
            if match := _EVENTS_KEY.search(buffer, searched):
                self._add_keys(bytes(buffer[: match.start()]) + b'"":0}')
                self._drop(buffer, match.end())
                return buffer, True
            self._check_size(buffer)
        reason = (
            'it is not a trace, or is cut off before "traceEvents"' if opening else "it is empty"
        )
        raise UnreadableError(self.path, reason)

    def _drop(self, buffer: bytearray, count: int) -> None:
        del buffer[:count]
        self._consumed += count

    def _add_keys(self, data: bytes | bytearray) -> None:
        text = data.decode().strip()
        keys, _ = decode_at(text, 0) or (None, 0)
        if keys is None and len(text) < _MAX_REPAIR_CHARS:
            keys = repaired(text)
        if keys is None:  # Save what the analysis cannot do without.
            matches = re.finditer(rf'"({BASE_KEY}|{RANK_KEY})"\s*:\s*', text)
            keys = {m[1]: found[0] for m in matches if (found := decode_at(text, m.end()))}
        keys.pop("", None)
        self.header |= keys

    def _take_valid_events(self, buffer: bytearray) -> _Batch | None:
        """Takes events the fast way, by cutting the buffer between two of them.

        A cut anywhere else does not parse, and then it returns None.
        """
        cuts = list(_BETWEEN_EVENTS.finditer(buffer, max(len(buffer) - _CUT_SEARCH_BYTES, 0)))
        if not cuts:
            return None
        self._cuts += 1
        is_own = self._cuts % self._share.readers == self._share.number
        try:
            # Another reader's batch has no events here, and just enough text to count as progress.
            with memoryview(buffer)[: cuts[-1].start() + 1] as text:
                batch = _decoded(bytes(text)) if is_own else _Batch(b"{}", [])
        except msgspec.DecodeError:
            if self._share != _ONLY_READER:
                raise UnsharableError from None
            return None
        self._drop(buffer, cuts[-1].end() - 1)
        return batch

    def _take_events_one_by_one(self, buffer: bytearray, at_end: bool) -> tuple[_Batch, bool]:
        """Takes events the slow way, which the last block and invalid JSON need.

        Returns them, and whether the array of events has ended.
        """
        text = buffer.decode()
        pieces = []
        position = 0
        closed = False
        while (position := _skip_separator(text, position)) < len(text):
            if closed := text[position] == "]":
                break
            if text[position] != "{":
                raise UnreadableError(self.path, "it is not a trace: its events are not objects")
            found = self._event_at(text, position, at_end)
            if found is None:
                break
            piece, end = found
            if not at_end and _skip_separator(text, end) == len(text):
                break  # Its comma has not come yet.
            pieces.append(piece)
            self._is_repaired |= text.count(",", end, _skip_separator(text, end)) > 1
            position = end
        consumed = text[:position].encode()
        joined = b",".join(pieces)
        self._is_repaired |= closed and consumed.rstrip().endswith(b",")
        self._drop(buffer, len(consumed))
        try:
            return _decoded(joined) if self._share.number == 0 else _Batch(joined, []), closed
        except msgspec.DecodeError as error:
            raise UnreadableError(self.path, f"its JSON is damaged ({error})") from None

    def _event_at(self, text: str, start: int, at_end: bool) -> tuple[bytes, int] | None:
        """Returns the event as valid JSON and its end, or None if more of the file is needed."""
        if decoded := decode_at(text, start):
            piece = text[start : decoded[1]].encode()
            try:
                msgspec.json.decode(piece)
            except msgspec.DecodeError:
                return self._encode_repaired(decoded[0]), decoded[1]
            return piece, decoded[1]
        ends = _EVENT_END.finditer(text, start, start + _MAX_REPAIR_CHARS)
        for _, end in zip(range(_MAX_REPAIR_ATTEMPTS), ends, strict=False):
            if event := repaired(text[start : end.end()]):
                return self._encode_repaired(event), end.end()
        if at_end and len(_EVENT_END.findall(text, start)) > _MAX_REPAIR_ATTEMPTS:
            excerpt = " ".join(text[start : start + 80].split())
            raise UnreadableError(self.path, f"its JSON is damaged at `{excerpt}`")
        return None

    def _encode_repaired(self, event: dict[str, Any]) -> bytes:
        self._is_repaired = True
        text = json.dumps(event, ensure_ascii=False)
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()


def _skip_separator(text: str, position: int) -> int:
    match = _SEPARATOR.match(text, position)
    return match.end() if match else position
