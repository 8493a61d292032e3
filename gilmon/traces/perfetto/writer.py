"""Writes a trace in Perfetto's own format."""

import bisect
import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from gilmon.intervals import Numbering
from gilmon.messages import progress
from gilmon.traces import events
from gilmon.traces.canvas import Args, Arrows, Metadata, Slices, WaiterCounts
from gilmon.traces.parts import Part, UnchangedFile
from gilmon.traces.perfetto.metadata import END_EVENT, END_KEY, HEADER_EVENT, METADATA
from gilmon.traces.perfetto.tracks import MAX_LAYERS, Tracks, process_of
from gilmon.traces.torch_reader import DEVICE_CATEGORIES

_PACKETS_PER_WRITE = 10_000


class _Event(events.Event, gc=False):
    id: int | str = 0
    bp: str = ""


class _Label(NamedTuple):
    category: str | None
    name: str
    args: Args


@dataclass(slots=True)
class _Slice:
    start: int
    end: int
    label: _Label
    flows: tuple[int, ...] = ()


@dataclass
class _Row:
    slices: list[_Slice] = field(default_factory=list)
    begun: list[tuple[int, _Label]] = field(default_factory=list)
    # Each end has its time, whether it belongs to the next slice rather than the enclosing one, and
    # its flow id.
    flow_ends: list[tuple[int, bool, int]] = field(default_factory=list)


def write_pftrace(path: Path, header: dict[str, Any], parts: Iterable[Part]) -> None:
    writer = _Writer(events.base_time(header))
    for part in parts:
        writer.add(part)
    with path.open("wb") as file:
        file.writelines(writer.serialize(header))


class _Writer:
    def __init__(self, base_ns: int) -> None:
        self._base_ns = base_ns
        self._tracks = Tracks()
        self._rows: dict[int, _Row] = defaultdict(_Row)
        self._flow_ids: Numbering[tuple[str | None, int | str]] = Numbering()
        self._instants: list[tuple[int, int, _Label]] = []
        self._counts: list[tuple[int, int, float]] = []
        self._builder = TraceProtoBuilder()

    def _time(self, microseconds: float) -> int:
        whole = math.floor(microseconds) if abs(microseconds) < events.LATEST_US else 0
        return whole * 1000 + round(min(max(microseconds - whole, 0), 1) * 1000)

    def add(self, part: Part) -> None:
        tracks = self._tracks
        if isinstance(part, UnchangedFile):
            for batch in part.whole_events():
                self.add(batch)
        elif isinstance(part, list):
            for whole in part:
                with contextlib.suppress(msgspec.ValidationError):
                    self._add_foreign(msgspec.convert(whole, _Event, strict=False))
        elif isinstance(part, Slices):
            columns = (column.tolist() for column in vars(part.spans).values())
            for row, start, end, name, args in zip(*columns, part.names, part.args, strict=True):
                piece = _Slice(max(start, 0), max(end, 0), _Label(part.category, name, args))
                self._rows[tracks.row(part.pid, row)].slices.append(piece)
        elif isinstance(part, Arrows):
            flows = [self._flow_ids.number((part.category, number)) + 1 for number in part.ids]
            for rows, times in ((part.from_row, part.leaves), (part.to_row, part.arrives)):
                for row, time, flow in zip(rows.tolist(), times.tolist(), flows, strict=True):
                    self._rows[tracks.row(part.pid, row)].flow_ends.append((time, False, flow))
        elif isinstance(part, WaiterCounts):
            uuid = tracks.use(tracks.counter(part.pid, "GIL waiters"))
            counts = zip(part.times.tolist(), part.counts.tolist(), strict=True)
            self._counts += ((max(time, 0), uuid, count) for time, count in counts)
        else:
            self._add_metadata(part)

    def _add_foreign(self, event: _Event) -> None:
        rest, _ = event.rest_ns or (0, 0)
        time = max(self._base_ns + self._time(event.ts) + rest, 0)
        tracks = self._tracks
        label = _Label(event.cat, event.name, event.args if isinstance(event.args, dict) else {})
        if event.ph == "M":
            self._add_metadata(Metadata(event.pid, event.tid, event.name, label.args, time))
        elif event.ph == "C":
            for key, value in label.args.items():
                if isinstance(value, int | float) and abs(value) < 1e300:
                    uuid = tracks.use(tracks.counter(event.pid, f"{event.name} {key}"))
                    self._counts.append((time, uuid, value))
        elif event.ph in ("X", "B", "E", "s", "t", "f"):
            self._add_to_row(time, event, label)
        else:
            self._instants.append((time, tracks.use(tracks.row(event.pid, event.tid)), label))

    def _add_to_row(self, time: int, event: _Event, label: _Label) -> None:
        row = self._rows[self._tracks.row(event.pid, event.tid)]
        if event.ph == "X":
            at_start, at_end = event.rest_ns or (0, 0)
            duration = max(self._time(event.dur) + at_end - at_start, 0)
            row.slices.append(_Slice(time, time + duration, label))
            if event.cat in DEVICE_CATEGORIES:
                self._tracks.device_pids.add(self._tracks.pid(event.pid))
        elif event.ph == "B":
            row.begun.append((time, label))
        elif event.ph == "E":
            if row.begun:
                start, begin = row.begun.pop()
                row.slices.append(_Slice(start, max(time, start), begin))
        else:
            flow = self._flow_ids.number((event.cat, event.id)) + 1
            row.flow_ends.append((time, event.ph == "f" and event.bp != "e", flow))

    def _add_metadata(self, metadata: Metadata) -> None:
        tracks = self._tracks
        if metadata.name in (events.PROCESS_EVENT, events.RANK_EVENT):
            label = _metadata_label(metadata.name, metadata.args)
            time = max(metadata.time or 0, 0)
            self._instants.append((time, tracks.process(metadata.pid), label))
        elif isinstance(name := metadata.args.get("name"), str):
            if metadata.name == "process_name":
                tracks.name(tracks.process(metadata.pid), name)
            elif metadata.name == "thread_name":
                tracks.name(tracks.row(metadata.pid, metadata.row), name)

    def serialize(self, header: dict[str, Any]) -> Iterator[bytes]:
        placed = {uuid: self._lay_out(uuid, row) for uuid, row in self._rows.items() if row.slices}
        # Events that have no time of their own must not stretch the timeline back to the base.
        first = min((self._rows[uuid].slices[0].start for uuid in placed), default=0)
        if placed:  # The header leads, so that its first key is quick to find.
            uuid = process_of(next(iter(placed)))
            label = _metadata_label(HEADER_EVENT, header | {END_KEY: True})
            self._describe(self._packet(first, uuid, TrackEvent.TYPE_INSTANT), label)
        for descriptor in self._tracks.descriptors():
            self._builder.add_packet().track_descriptor.CopyFrom(descriptor)
        for time, uuid, label in self._instants:
            timeless = label.name == events.RANK_EVENT
            self._describe(
                self._packet(first if timeless else time, uuid, TrackEvent.TYPE_INSTANT), label
            )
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
                        self._describe(packet, begun.label)
                    if count % _PACKETS_PER_WRITE == 0:
                        yield self._builder.serialize()
                        self._builder = TraceProtoBuilder()
                        advance(_PACKETS_PER_WRITE)
        if placed:
            end = self._packet(first, process_of(next(iter(placed))), TrackEvent.TYPE_INSTANT)
            self._describe(end, _metadata_label(END_EVENT, {}))
        yield self._builder.serialize()

    def _lay_out(self, uuid: int, row: _Row) -> list[tuple[int, int, _Slice | None]]:
        """Returns each slice's beginning and end, in an order in which they nest."""
        row.slices.sort(key=lambda piece: (piece.start, -piece.end))
        edges: list[tuple[int, int, _Slice | None]] = []
        layers: list[list[int]] = []
        parents: list[int] = []
        for index, piece in enumerate(row.slices):
            for layer in range(MAX_LAYERS):
                if layer == len(layers):
                    layers.append([])
                stack = layers[layer]
                track = self._tracks.use(uuid, layer)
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
        packet.timestamp = time
        packet.trusted_packet_sequence_id = 1
        event = packet.track_event
        event.track_uuid = uuid
        event.type = kind
        return event

    @staticmethod
    def _describe(packet: Any, label: _Label) -> None:
        packet.name = label.name
        if label.category:
            packet.categories.append(label.category)
        for key, value in label.args.items():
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


def _metadata_label(name: str, content: dict[str, Any]) -> _Label:
    return _Label(METADATA, name, {"json": json.dumps(content)})
