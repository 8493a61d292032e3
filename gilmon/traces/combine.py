"""Puts the events of several files and recordings on one timeline."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gilmon.model import GRID_NS, Process, Rank
from gilmon.traces import events
from gilmon.traces.chrome.reader import JsonTrace
from gilmon.traces.contents import Pid, TraceFile, reading
from gilmon.traces.drawing import GilEvents
from gilmon.traces.events import lane_id

# Above Linux's pids, for those that two ranks share: device numbers, or pids of different hosts.
_FIRST_SPARE_PID = 1 << 22
# Flow ids are global in Perfetto. Each file after the first gets a range, and so does gilmon.
_FLOW_RANGE = 1 << 36


@dataclass
class Placed:
    """A rank with what must be added to its clock to make it the job's."""

    rank: Rank
    shift_ns: int = 0


class Timeline:
    def __init__(self, ranks: list[Placed], files: list[TraceFile]) -> None:
        self._ranks, self._files = ranks, files
        self._numbers = list(dict.fromkeys(placed.rank.number for placed in ranks))
        self._shifts = {p.rank.number: p.shift_ns // GRID_NS * GRID_NS for p in ranks}
        self._pids: dict[tuple[int | None, Pid], Pid] = {}
        self._taken: set[Pid] = set()
        self._spare_pids = itertools.count(_FIRST_SPARE_PID)
        self.base_ns = self._choose_base()

    def _choose_base(self) -> int:
        """torch's own, so that its events stay as they are, unless some would come before it."""
        starts = [
            process.start + self._shifts[rank.number] for rank, _, process in self._processes()
        ]
        files = [file for file in self._files if not file.has_gil_events] or self._files
        bases = [events.base_time(file.source.header) for file in files]
        if bases and min(bases) <= min(starts, default=min(bases)):
            return min(bases)
        return events.start_of_day(max(min(starts), 0))

    def header(self) -> dict[str, Any]:
        header: dict[str, Any] = {events.BASE_KEY: self.base_ns}
        for file in self._files:
            header = file.source.header | header
        header.pop(events.SUMMARY_KEY, None)
        if not self.base_ns:
            header.pop(events.BASE_KEY, None)
        rank = self._ranks[0].rank
        if len(self._numbers) > 1:
            header.pop(events.RANK_KEY, None)
        elif rank.number is not None:
            header.setdefault(events.RANK_KEY, {"rank": rank.number, "world_size": rank.world_size})
        return header

    def parts(self) -> Iterator[Iterable[bytes | bytearray]]:
        """The GIL comes first, so that a file that gets cut off still has a report in it."""
        flow_ids = itertools.count(_FLOW_RANGE * len(self._files) + _FLOW_RANGE // 2)
        for rank, pid, process in self._processes():
            base_ns = self.base_ns - self._shifts[rank.number]
            drawn = GilEvents(process, int(self._pid(rank.number, pid)), base_ns, flow_ids)
            yield from ([batch] for batch in drawn.batches())
        for index, file in enumerate(self._files):
            with reading(file.source.path):
                yield from self._torch_events(file, index * _FLOW_RANGE)
        yield [events.encode(list(self._labels()))[1:-1]]

    def _processes(self) -> Iterator[tuple[Rank, int, Process]]:
        for placed in self._ranks:
            for index, process in enumerate(placed.rank.processes):
                renumbered = placed.rank.torch_pid if index == 0 else None
                yield placed.rank, renumbered or process.facts.pid, process

    def _pid(self, number: int | None, pid: Pid) -> Pid:
        if (number, pid) not in self._pids:
            free = pid
            while free in self._taken:
                free = next(self._spare_pids) if isinstance(pid, int) else f"{free} (rank {number})"
            self._pids[number, pid] = free
            self._taken.add(free)
        return self._pids[number, pid]

    def _labels(self) -> Iterator[dict[str, Any]]:
        torch_pids = {(file.rank, pid) for file in self._files for pid in file.pids}
        several = len(self._numbers) > 1
        for rank, pid, process in self._processes():
            name = process.facts.name
            if several and rank.number is not None:
                name = f"rank {rank.number}: {name}"
            if several or (rank.number, pid) not in torch_pids:
                yield _metadata("process_name", self._pid(rank.number, pid), name=name)
        if several:
            for (number, _), merged_pid in self._pids.items():
                yield _metadata(events.RANK_EVENT, merged_pid, rank=number)

    def _torch_events(
        self, file: TraceFile, first_flow: int
    ) -> Iterator[Iterable[bytes | bytearray]]:
        source, own_base = file.source, events.base_time(file.source.header)
        pids = sorted(file.pids, key=str)
        merged_pids = [self._pid(file.rank_of_pid.get(pid, file.rank), pid) for pid in pids]
        untouched = (
            merged_pids == pids
            and not file.has_gil_events
            and not file.rank_of_pid
            and own_base + self._shifts[file.rank] == self.base_ns
            and not first_flow
        )
        if untouched and isinstance(source, JsonTrace) and not source.mended:
            yield source.verbatim()
            return
        for batch in source.batches():
            if untouched:
                yield [batch.text]
                continue
            moved = (
                self._moved(event, file, own_base, first_flow)
                for event in events.as_dicts(batch.text)
            )
            yield [events.encode([event for event in moved if event])[1:-1]]

    def _moved(
        self, event: dict[str, Any], file: TraceFile, own_base: int, first_flow: int
    ) -> dict[str, Any] | None:
        """The event in its new place, or None for one of gilmon's, which are drawn afresh."""
        tid, pid = event.get("tid"), event.get("pid")
        if file.has_gil_events and event.get("cat") in events.OWN_CATEGORIES:
            return None
        on_own_row = isinstance(tid, int) and events.FIRST_ROW <= tid <= events.LAST_ROW
        is_own = event.get("name") in (events.PROCESS_EVENT, events.RANK_EVENT)
        if event.get("ph") == "M" and (is_own or (file.has_gil_events and on_own_row)):
            return None
        number = file.rank
        if isinstance(pid, int | str):
            number = file.rank_of_pid.get(lane_id(pid), number)
            if (moved_pid := self._pid(number, lane_id(pid))) != lane_id(pid):
                event["pid"] = moved_pid
        shift_ns = own_base + self._shifts.get(number, 0) - self.base_ns
        if shift_ns and isinstance(ts := event.get("ts"), int | float):
            whole_us, rest_ns = divmod(shift_ns, 1000)
            event["ts"] = round(ts + whole_us + rest_ns / 1000, 3) if rest_ns else ts + whole_us
        if isinstance(event.get("id"), int) and event.get("ph") in ("s", "t", "f"):
            event["id"] += first_flow
        return event


def _metadata(kind: str, pid: Pid, **args: object) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": 0, "ts": 0, "args": args}
