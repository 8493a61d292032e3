"""Puts the events of several files and recordings on one timeline."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gilmon.intervals import integers
from gilmon.model import GRID_NS, Process, Rank, TorchEvents, tables_of
from gilmon.traces import events
from gilmon.traces.canvas import Metadata
from gilmon.traces.chrome.reader import JsonTrace
from gilmon.traces.contents import TraceFile, ranks_in_file, reading
from gilmon.traces.drawing import Drawing
from gilmon.traces.earlier_runs import KEEP_KEY, Reason
from gilmon.traces.events import EventDict, Pid, lane_id
from gilmon.traces.parts import Part, UnchangedFile
from gilmon.traces.torch_reader import joined

# Two ranks can have the same pid, as with device numbers or the pids of different hosts. One of
# them then gets a spare pid, above the range that Linux uses.
_FIRST_SPARE_PID = 1 << 22
# Flow ids are global in Perfetto. Each file after the first gets a range, and so does gilmon.
_FLOW_RANGE = 1 << 36


class Timeline:
    def __init__(
        self,
        ranks: list[Rank],
        files: list[TraceFile],
        shifts: dict[int | None, int],
        keep: Reason | None = None,
    ) -> None:
        """`shifts` says, by rank, what must be added to the rank's clock to give the job's."""
        self._first_rank = ranks[0]
        self._files = files
        self._keep = keep
        self._has_several = len({rank.number for rank in ranks}) > 1
        self._shifts = {number: shift // GRID_NS * GRID_NS for number, shift in shifts.items()}
        self._pids: dict[tuple[int | None, Pid], Pid] = {}
        self._taken: set[Pid] = set()
        self._spare_pids = itertools.count(_FIRST_SPARE_PID)
        # Each process is listed with the number of its rank, and the pid that its events get.
        self._processes: list[tuple[int | None, Pid, Process]] = []
        sharing: dict[Pid, list[Process]] = defaultdict(list)
        for rank in ranks:
            for index, unmoved in enumerate(rank.processes):
                process = unmoved.shifted(self._shifts.get(rank.number, 0))
                pid = (rank.torch_pid if index == 0 else None) or process.facts.pid
                # Recordings of one pid are told apart by their times. Those from two containers can
                # overlap, and then one needs another pid.
                while any(
                    other.start < process.end and process.start < other.end
                    for other in sharing[self._pid(rank.number, pid)]
                ):
                    pid = next(self._spare_pids)
                sharing[merged := self._pid(rank.number, pid)].append(process)
                self._processes.append((rank.number, merged, process))
        for file in files:
            for own_pid in sorted(file.pids, key=str):
                self._pid(file.rank_of(own_pid), own_pid)
        self._base_ns = self._choose_base()

    def _pid(self, number: int | None, pid: Pid) -> Pid:
        if (number, pid) not in self._pids:
            free = pid
            while free in self._taken:
                free = next(self._spare_pids) if isinstance(pid, int) else f"{free} (rank {number})"
            self._pids[number, pid] = free
            self._taken.add(free)
        return self._pids[number, pid]

    def _choose_base(self) -> int:
        """Returns torch's base time, so that its events can stay as they are, unless some of
        gilmon's would come before it."""
        starts = [process.start for _, _, process in self._processes]
        files = [file for file in self._files if not file.has_gil_events] or self._files
        bases = [events.base_time(file.source.header) for file in files]
        if bases and min(bases) <= min(starts, default=min(bases)):
            return min(bases)
        return events.start_of_day(max(min(starts), 0))

    def header(self) -> dict[str, Any]:
        header: dict[str, Any] = {events.BASE_KEY: self._base_ns}
        for file in self._files:
            header = file.source.header | header
        for key in (events.SUMMARY_KEY, events.CHECKSUM_KEY, KEEP_KEY):
            header.pop(key, None)
        if not self._base_ns:
            header.pop(events.BASE_KEY, None)
        rank = self._first_rank
        if self._has_several:
            header.pop(events.RANK_KEY, None)
        elif rank.number is not None:
            header.setdefault(events.RANK_KEY, {"rank": rank.number, "world_size": rank.world_size})
        return {KEEP_KEY: self._keep} | header if self._keep else header

    def ranks(self, path: Path) -> list[Rank]:
        """Returns the ranks as they will be read back from the file at this path."""
        processes = [(pid, process) for _, pid, process in self._processes]
        torch = joined([self._moved_tables(file) for file in self._files])
        return ranks_in_file(processes, torch, self._rank_of_pid(), self.header(), path)

    def _rank_of_pid(self) -> dict[Pid, int | None]:
        return {pid: number for (number, _), pid in self._pids.items() if self._has_several}

    def _moved_tables(self, file: TraceFile) -> TorchEvents:
        lanes = [(self._pid(file.rank_of(pid), pid), tid) for pid, tid in file.torch.lanes]
        shifts = integers([self._shifts.get(file.rank_of(pid), 0) for pid, _ in file.torch.lanes])
        tables = {
            name: table.shifted(shifts[table.thread]) if shifts.any() else table
            for name, table in tables_of(file.torch).items()
        }
        return replace(file.torch, lanes=lanes, **tables)

    def parts(self) -> Iterator[Part]:
        """Yields the GIL's events first, so that a file that gets cut off still gives a report."""
        flow_ids = itertools.count(_FLOW_RANGE * len(self._files) + _FLOW_RANGE // 2)
        for _, pid, process in self._processes:
            yield from Drawing(process, int(pid), flow_ids)
        for index, file in enumerate(self._files):
            with reading(file.source.path):
                yield from self._torch_events(file, index * _FLOW_RANGE)
        yield from self._labels()

    def _labels(self) -> Iterator[Metadata]:
        torch_pids = {(file.rank, pid) for file in self._files for pid in file.pids}
        for number, pid, process in self._processes:
            name = process.facts.name
            if process.facts.is_sampled:
                name += " (sampled)"
            if self._has_several and number is not None:
                name = f"rank {number}: {name}"
            if self._has_several or (number, pid) not in torch_pids:
                yield Metadata(pid, 0, "process_name", {"name": name})
        for merged_pid, number in self._rank_of_pid().items():
            yield Metadata(merged_pid, 0, events.RANK_EVENT, {"rank": number})

    def _torch_events(self, file: TraceFile, first_flow: int) -> Iterator[Part]:
        source = file.source
        own_base = events.base_time(file.source.header)
        untouched = (
            all(self._pid(file.rank_of(pid), pid) == pid for pid in file.pids)
            and not file.has_gil_events
            and not file.rank_of_pid
            and own_base + self._shifts.get(file.rank, 0) == self._base_ns
            and not first_flow
            and file.correction is None
        )
        if untouched and isinstance(source, JsonTrace):
            yield UnchangedFile(source.text, source.whole_events)
            return
        for batch in source.whole_events():
            moved = (self._moved(event, file, own_base, first_flow) for event in batch)
            yield [event for event in moved if event]

    def _moved(
        self, event: EventDict, file: TraceFile, own_base: int, first_flow: int
    ) -> EventDict | None:
        """Returns the event in its new place, or None for one of gilmon's, which are redrawn."""
        tid = event.get("tid")
        pid = event.get("pid")
        if file.has_gil_events and event.get("cat") in events.OWN_CATEGORIES:
            return None
        on_own_row = isinstance(tid, int) and events.FIRST_ROW <= tid <= events.LAST_ROW
        is_own = event.get("name") in (events.PROCESS_EVENT, events.RANK_EVENT)
        if event.get("ph") == "M" and (is_own or (file.has_gil_events and on_own_row)):
            return None
        number = file.rank
        if isinstance(pid, int | str):
            number = file.rank_of(lane_id(pid))
            if (moved_pid := self._pid(number, lane_id(pid))) != lane_id(pid):
                event["pid"] = moved_pid
        if file.correction is not None:
            file.correction.apply_to_event(event, own_base)
        shift_ns = own_base + self._shifts.get(number, 0) - self._base_ns
        if shift_ns and isinstance(ts := event.get("ts"), int | float):
            whole_us, rest_ns = divmod(shift_ns, 1000)
            event["ts"] = round(ts + whole_us + rest_ns / 1000, 3) if rest_ns else ts + whole_us
        if isinstance(event.get("id"), int) and event.get("ph") in ("s", "t", "f"):
            event["id"] += first_flow
        return event
