"""Gives every row of a Chrome trace a Perfetto track, from whose uuid the row can be read back."""

import itertools
from collections.abc import Iterator
from typing import Any

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackDescriptor

from gilmon.traces.events import FIRST_ROW, LAST_ROW, lane_id

# A track's uuid is its layer, pid and tid side by side. Slices that overlap without nesting go to
# further layers.
_TID_BITS = 32
_PID_BITS = 24
_MAX_PID = (1 << 23) - 1
_SPARE_PIDS = 1 << 23
_SPARE_TIDS = 1 << 31
MAX_LAYERS = 256
_ROW_STEP = 10_000_000


def lane_of(uuid: int) -> tuple[int, int]:
    return uuid >> _TID_BITS & (1 << _PID_BITS) - 1, uuid & (1 << _TID_BITS) - 1


def _uuid(pid: int, tid: int, layer: int = 0) -> int:
    return (layer << _PID_BITS | pid) << _TID_BITS | tid


def process_of(uuid: int) -> int:
    return _uuid(lane_of(uuid)[0], 0)


class Tracks:
    def __init__(self) -> None:
        self._pids: dict[Any, int] = {}
        self._tids: dict[tuple[int, Any], int] = {}
        self._spare_pids = itertools.count(_SPARE_PIDS)
        self._spare_tids = itertools.count(_SPARE_TIDS)
        self._names: dict[int, str] = {}
        self._counters: set[int] = set()
        self._layers: set[tuple[int, int]] = set()
        self._used: set[int] = set()
        self.device_pids: set[int] = set()

    def pid(self, pid: int | str) -> int:
        pid = lane_id(pid)
        if pid not in self._pids:
            # Zero is the kernel's idle process to Perfetto, and the first GPU to torch.
            usable = isinstance(pid, int) and 0 < pid <= _MAX_PID
            self._pids[pid] = int(pid) if usable else next(self._spare_pids)
            self._names[_uuid(self._pids[pid], 0)] = str(pid)
        return self._pids[pid]

    def process(self, pid: int | str) -> int:
        return _uuid(self.pid(pid), 0)

    def row(self, pid: int | str, tid: int | str) -> int:
        number = self.pid(pid)
        tid = lane_id(tid)
        if (number, tid) not in self._tids:
            usable = isinstance(tid, int) and 0 < tid <= LAST_ROW
            self._tids[number, tid] = int(tid) if usable else next(self._spare_tids)
            self._names[_uuid(number, self._tids[number, tid])] = str(tid)
        return _uuid(number, self._tids[number, tid])

    def counter(self, pid: int | str, name: str) -> int:
        uuid = self.row(pid, f"counter {name}")
        self._names[uuid] = name
        self._counters.add(uuid)
        return uuid

    def use(self, uuid: int, layer: int = 0) -> int:
        self._used.add(uuid)
        if layer:
            self._layers.add((uuid, layer))
        return _uuid(*lane_of(uuid), layer)

    def name(self, uuid: int, name: str) -> None:
        self._names[uuid] = name

    def descriptors(self) -> Iterator[Any]:
        for pid in self._pids.values():
            track = TrackDescriptor(uuid=_uuid(pid, 0))
            track.process.pid = pid
            track.process.process_name = self._names[track.uuid]
            yield track
        rows = {uuid for uuid in self._used if lane_of(uuid)[1]}
        own_rows = {uuid for uuid in rows if FIRST_ROW <= lane_of(uuid)[1] <= LAST_ROW}
        parents = {row: _uuid(lane_of(row)[0], lane_of(row)[1] % _ROW_STEP) for row in own_rows}
        python_names = {parents[row]: self._names[row].rpartition(" ")[0] for row in own_rows}
        for uuid in sorted(rows - own_rows | set(python_names)):
            yield self._row_descriptor(uuid, python_names.get(uuid) or self._names.get(uuid, ""))
        for uuid in sorted(own_rows):
            yield TrackDescriptor(uuid=uuid, parent_uuid=parents[uuid], name=self._names[uuid])
        for uuid, layer in sorted(self._layers):
            layered = _uuid(*lane_of(uuid), layer)
            yield TrackDescriptor(uuid=layered, parent_uuid=uuid, name=self._names[uuid])

    def _row_descriptor(self, uuid: int, name: str) -> Any:
        pid, tid = lane_of(uuid)
        track = TrackDescriptor(uuid=uuid)
        if tid < _SPARE_TIDS and pid < _SPARE_PIDS and pid not in self.device_pids:
            track.thread.pid = pid
            track.thread.tid = tid
            track.thread.thread_name = name
        else:
            track.parent_uuid = _uuid(pid, 0)
            track.name = name
        if uuid in self._counters:
            track.counter.SetInParent()
        return track
