"""Reads a trace in Perfetto's own format, as writer.py writes it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from gilmon.errors import UnreadableError, pass_on_interruption
from gilmon.messages import progress
from gilmon.traces import events
from gilmon.traces.byte_stream import MAX_PIECE_BYTES, read_blocks
from gilmon.traces.perfetto.metadata import END_EVENT, END_KEY, HEADER_EVENT, METADATA
from gilmon.traces.perfetto.tracks import lane_of

_PACKET_TAG = 0x0A


def _whole_packets(data: bytes) -> int:
    """Returns how many of the bytes make up whole packets."""
    end = 0
    while end < len(data):
        if data[end] != _PACKET_TAG:
            raise DecodeError
        size = 0
        position = end + 1
        for shift, byte in zip(range(0, 35, 7), data[position : position + 5], strict=False):
            size |= (byte & 127) << shift
            position += 1
            if byte < 128:
                break
        else:
            return end
        if position + size > len(data):
            return end
        end = position + size
    return end


class PerfettoTrace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.truncated = False

    def batches(self) -> Iterator[list[events.Event]]:
        return (msgspec.convert(batch, list[events.Event]) for batch in self.whole_events())

    def arguments(self, some: list[events.Event], /, kind: type[events.A]) -> list[events.A]:
        args = [event.args or {} for event in some]
        return msgspec.convert(args, list[kind], strict=False)  # type: ignore[valid-type]

    def whole_events(self) -> Iterator[list[events.EventDict]]:
        translator = _Translator()
        pending = b""
        with progress(f"Reading {self.path.name}", self.path.stat().st_size) as advance:
            try:
                for block in read_blocks(self.path, advance):
                    pending += block
                    end = _whole_packets(pending)
                    packets = Trace.FromString(pending[:end]).packet
                    pending = pending[end:]
                    if len(pending) > MAX_PIECE_BYTES:
                        raise DecodeError
                    yield list(translator.translate(packets))
            except (DecodeError, ValueError, RecursionError) as error:
                pass_on_interruption(error)
                raise UnreadableError(self.path, "it is not a trace, or is damaged") from None
        self.truncated = bool(pending) or translator.lacks_end or any(translator.begun.values())
        self.header = translator.header | {events.BASE_KEY: translator.base_ns or 0}


class _Translator:
    def __init__(self) -> None:
        self.header: dict[str, Any] = {}
        self.lacks_end = False
        self.base_ns: int | None = None
        self.begun: dict[int, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
        self._counter_names: dict[int, str] = {}
        self._open_flows: dict[int, dict[str, Any]] = {}

    def translate(self, packets: Any) -> Iterator[dict[str, Any]]:
        for packet in packets:
            if packet.HasField("track_descriptor"):
                yield from self._track(packet.track_descriptor)
            elif packet.HasField("track_event"):
                if self.base_ns is None:
                    self.base_ns = events.start_of_day(packet.timestamp)
                yield from self._event(packet.timestamp - self.base_ns, packet.track_event)

    def _track(self, track: Any) -> Iterator[dict[str, Any]]:
        pid, tid = lane_of(track.uuid)
        if track.HasField("counter"):
            self._counter_names[track.uuid] = _text(track.name)
            return
        kind = "process_name" if track.HasField("process") else "thread_name"
        name = track.process.process_name or track.thread.thread_name or track.name
        yield {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": _text(name)}}

    def _event(self, time: int, source: Any) -> Iterator[dict[str, Any]]:
        uuid = source.track_uuid
        if source.type == TrackEvent.TYPE_SLICE_END:
            if self.begun[uuid]:
                start, event = self.begun[uuid].pop()
                yield event | {"ph": "X", "dur": (time - start) / 1000}
            return
        pid, tid = lane_of(uuid)
        event = {
            "cat": _text(next(iter(source.categories), "")),
            "name": _text(source.name),
            "pid": pid,
            "tid": tid,
            "ts": time / 1000,
            "args": {_text(note.name): _value(note) for note in source.debug_annotations},
        }
        if source.type == TrackEvent.TYPE_SLICE_BEGIN:
            self.begun[uuid].append((time, event))
            yield from self._flows(event, source.flow_ids)
        elif source.type == TrackEvent.TYPE_COUNTER:
            name, _, key = self._counter_names.get(uuid, "").rpartition(" ")
            category = events.WAITERS if (name, key) == ("GIL", "waiters") else ""
            yield event | {
                "ph": "C",
                "cat": category,
                "name": name,
                "args": {key: source.double_counter_value},
            }
        elif event["cat"] != METADATA:
            yield event | {"ph": "i", "s": "t"}
        elif isinstance(content := json.loads(str(event["args"].get("json"))), dict):
            if source.name == HEADER_EVENT:
                self.lacks_end = bool(content.pop(END_KEY, False))
                self.header = content
            elif source.name == END_EVENT:
                self.lacks_end = False
            else:
                yield event | {"ph": "M", "cat": "", "args": content}

    def _flows(self, event: dict[str, Any], flow_ids: list[int]) -> Iterator[dict[str, Any]]:
        category = events.HANDOFF if event["cat"] == events.GIL else "flow"
        for flow in flow_ids:
            here = {key: event[key] for key in ("pid", "tid", "ts")}
            here |= {"cat": category, "name": category, "id": flow}
            if other := self._open_flows.pop(flow, None):
                first, second = sorted((other, here), key=lambda end: end["ts"])
                yield first | {"ph": "s"}
                yield second | {"ph": "f", "bp": "e"}
            else:
                self._open_flows[flow] = here


def _text(field: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _value(annotation: Any) -> Any:
    kind = annotation.WhichOneof("value")
    if kind == "legacy_json_value":
        return json.loads(annotation.legacy_json_value)
    value = getattr(annotation, kind) if kind else None
    return value if isinstance(value, bool | int | float | str) else None
