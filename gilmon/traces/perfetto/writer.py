"""Writes Chrome trace events in Perfetto's own format."""

import bisect
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from gilmon.messages import progress
from gilmon.traces import events
from gilmon.traces.columns import Numbering
from gilmon.traces.perfetto.tracks import MAX_LAYERS, Tracks
from gilmon.traces.torch_reader import DEVICE_CATEGORIES

# The category of the instants that carry what Chrome JSON keeps in metadata events and its header.
METADATA, HEADER_EVENT = "gil_metadata", "gilmon_header"
_PACKETS_PER_WRITE = 10_000


class _Event(events.Event, gc=False):
    id: int | str = 0
    bp: str = ""


@dataclass(slots=True)
class _Slice:
    start: int
    end: int
    event: events.Event
    flows: tuple[int, ...] = ()


@dataclass
class _Row:
    slices: list[_Slice] = field(default_factory=list)
    begun: list[tuple[int, events.Event]] = field(default_factory=list)
    # (time, whether it belongs to the next slice rather than the enclosing one, flow id)
    flow_ends: list[tuple[int, bool, int]] = field(default_factory=list)


def write_pftrace(
    path: Path, header: dict[str, Any], parts: Iterable[Iterable[bytes | bytearray]]
) -> None:
    writer = _Writer(events.base_time(header))
    for part in parts:
        for event in events.decode_events(b"".join(part), _Event):
            writer.add(event)
    with path.open("wb") as file:
        file.writelines(writer.serialize(header))


class _Writer:
    def __init__(self, base_ns: int) -> None:
        self._base_ns = base_ns
        self._tracks = Tracks()
        self._rows: dict[int, _Row] = defaultdict(_Row)
        self._flow_ids: Numbering[tuple[str | None, int | str]] = Numbering()
        self._instants: list[tuple[int, int, events.Event]] = []
        self._counts: list[tuple[int, int, float]] = []
        self._builder = TraceProtoBuilder()

    def _time(self, microseconds: float) -> int:
        whole = math.floor(microseconds) if abs(microseconds) < events.LATEST_US else 0
        return whole * 1000 + round(min(max(microseconds - whole, 0), 1) * 1000)

    def add(self, event: _Event) -> None:
        rest, _ = event.rest_ns or (0, 0)
        time, tracks = max(self._base_ns + self._time(event.ts) + rest, 0), self._tracks
        if event.ph == "M":
            self._add_metadata(time, event)
        elif event.ph == "C":
            for key, value in _arguments(event).items():
                if isinstance(value, int | float) and abs(value) < 1e300:
                    uuid = tracks.use(tracks.counter(event.pid, f"{event.name} {key}"))
                    self._counts.append((time, uuid, value))
        elif event.ph in ("X", "B", "E", "s", "t", "f"):
            self._add_to_row(time, event)
        else:
            self._instants.append((time, tracks.use(tracks.row(event.pid, event.tid)), event))

    def _add_to_row(self, time: int, event: _Event) -> None:
        row = self._rows[self._tracks.row(event.pid, event.tid)]
        if event.ph == "X":
            at_start, at_end = event.rest_ns or (0, 0)
            duration = max(self._time(event.dur) + at_end - at_start, 0)
            row.slices.append(_Slice(time, time + duration, event))
            if event.cat in DEVICE_CATEGORIES:
                self._tracks.device_pids.add(self._tracks.pid(event.pid))
        elif event.ph == "B":
            row.begun.append((time, event))
        elif event.ph == "E":
            if row.begun:
                start, begin = row.begun.pop()
                row.slices.append(_Slice(start, max(time, start), begin))
        else:
            flow = self._flow_ids.number((event.cat, event.id)) + 1
            row.flow_ends.append((time, event.ph == "f" and event.bp != "e", flow))

    def _add_metadata(self, time: int, event: _Event) -> None:
        tracks = self._tracks
        if event.name in (events.PROCESS_EVENT, events.RANK_EVENT):
            self._instants.append(
                (time, tracks.process(event.pid), _carrier(event.name, event.args))
            )
        elif isinstance(name := _arguments(event).get("name"), str):
            if event.name == "process_name":
                tracks.name(tracks.process(event.pid), name)
            elif event.name == "thread_name":
                tracks.name(tracks.row(event.pid, event.tid), name)

    def serialize(self, header: dict[str, Any]) -> Iterator[bytes]:
        placed = {uuid: self._lay_out(uuid, row) for uuid, row in self._rows.items() if row.slices}
        for descriptor in self._tracks.descriptors():
            self._builder.add_packet().track_descriptor.CopyFrom(descriptor)
        # Events that have no time of their own must not stretch the timeline back to the base.
        first = min((self._rows[uuid].slices[0].start for uuid in placed), default=0)
        for time, uuid, event in self._instants:
            timeless = event.name == events.RANK_EVENT
            self._describe(
                self._packet(first if timeless else time, uuid, TrackEvent.TYPE_INSTANT), event
            )
        if placed:
            uuid = self._tracks.process(self._rows[next(iter(placed))].slices[0].event.pid)
            carrier = _carrier(HEADER_EVENT, json.dumps(header).encode())
            self._describe(self._packet(first, uuid, TrackEvent.TYPE_INSTANT), carrier)
        for time, uuid, value in self._counts:
            self._packet(time, uuid, TrackEvent.TYPE_COUNTER).double_counter_value = value
        with progress("Writing", sum(map(len, placed.values()))) as advance:
            for edges in placed.values():
                for count, (time, uuid, begun) in enumerate(edges, 1):
                    if begun is None:
                        self._packet(time, uuid, TrackEvent.TYPE_SLICE_END)
                    else:
                        packet = self._packet(time, uuid, TrackEvent.TYPE_SLICE_BEGIN)
                        packet.flow_ids.extend(begun.flows)
                        self._describe(packet, begun.event)
                    if count % _PACKETS_PER_WRITE == 0:
                        yield self._builder.serialize()
                        self._builder = TraceProtoBuilder()
                        advance(_PACKETS_PER_WRITE)
        yield self._builder.serialize()

    def _lay_out(self, uuid: int, row: _Row) -> list[tuple[int, int, _Slice | None]]:
        """Each slice's beginning and end, in an order in which they nest."""
        row.slices.sort(key=lambda piece: (piece.start, -piece.end))
        edges: list[tuple[int, int, _Slice | None]] = []
        layers: list[list[int]] = []
        parents: list[int] = []
        for index, piece in enumerate(row.slices):
            for layer in range(MAX_LAYERS):
                if layer == len(layers):
                    layers.append([])
                stack, track = layers[layer], self._tracks.use(uuid, layer)
                while stack and row.slices[stack[-1]].end <= piece.start:
                    edges.append((row.slices[stack.pop()].end, track, None))
                if not stack or piece.end <= row.slices[stack[-1]].end:
                    break
            parents.append(stack[-1] if stack else -1)
            stack.append(index)
            edges.append((piece.start, track, piece))
        for layer, stack in enumerate(layers):
            edges += ((row.slices[i].end, self._tracks.use(uuid, layer), None) for i in stack[::-1])
        _attach_flows(row, parents)
        return edges

    def _packet(self, time: int, uuid: int, kind: int) -> Any:
        packet = self._builder.add_packet()
        packet.timestamp, packet.trusted_packet_sequence_id = time, 1
        event = packet.track_event
        event.track_uuid, event.type = uuid, kind
        return event

    @staticmethod
    def _describe(packet: Any, event: events.Event) -> None:
        packet.name = event.name
        if event.cat:
            packet.categories.append(event.cat)
        for key, value in _arguments(event).items():
            if isinstance(value, bool):
                packet.debug_annotations.add(name=key, bool_value=value)
            elif isinstance(value, int) and abs(value) < 2**63:
                packet.debug_annotations.add(name=key, int_value=value)
            elif isinstance(value, float):
                packet.debug_annotations.add(name=key, double_value=value)
            elif isinstance(value, str):
                packet.debug_annotations.add(name=key, string_value=value)
            else:
                packet.debug_annotations.add(name=key, legacy_json_value=json.dumps(value))


def _attach_flows(row: _Row, parents: list[int]) -> None:
    starts = [piece.start for piece in row.slices]
    for time, to_next, flow in row.flow_ends:
        index = (
            bisect.bisect_left(starts, time) if to_next else bisect.bisect_right(starts, time) - 1
        )
        while not to_next and index >= 0 and row.slices[index].end < time:
            index = parents[index]
        if 0 <= index < len(starts) and flow not in row.slices[index].flows:
            row.slices[index].flows += (flow,)


def _carrier(name: str, payload: bytes | msgspec.Raw) -> events.Event:
    args = msgspec.json.encode({"json": bytes(payload).decode()})
    return events.Event("i", METADATA, name, args=msgspec.Raw(args))


def _arguments(event: events.Event) -> dict[str, Any]:
    return next(iter(events.as_dicts(bytes(event.args))), {})
