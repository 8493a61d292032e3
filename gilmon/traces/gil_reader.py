"""Rebuilds processes from the events that gil_events.py wrote."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from gilmon.activities import Activity
from gilmon.errors import UnreadableError
from gilmon.intervals import contended_parts, hold_of, split
from gilmon.model import GRID_NS, Ints, Process, ProcessFacts, Site, Spans, Thread
from gilmon.traces import events
from gilmon.traces.columns import Numbering, args_decoder, integers, lanes_of, times_of
from gilmon.traces.events import Event, lane_id
from gilmon.traces.schema import SliceArgs, StoredProcess

_decode_args = args_decoder(SliceArgs)
_TABLES = {events.GC: "activities", events.ACTIVITY: "activities", events.STEP: "steps"}
# Whose slice it is: the event's pid and tid, and the real thread id.
_Owner = tuple[int | str, int | str, int]


class _Version(msgspec.Struct):
    format: int


class _Name(msgspec.Struct):
    name: str = ""


_decode_names = args_decoder(_Name)


@dataclass
class _Slices:
    """Those of one pid. The tables' `thread` indexes `owners`: a row and the real thread id."""

    owners: list[tuple[int | str, int]] = field(default_factory=list)
    tables: dict[str, Spans] = field(default_factory=dict)

    def during(self, process: Process) -> "_Slices":
        """For a pid that was traced more than once."""
        tables = {
            name: spans[(spans.start >= process.start) & (spans.start < process.end)]
            for name, spans in self.tables.items()
        }
        return _Slices(self.owners, tables)


def _on_grid(times: Ints) -> Ints:
    return (times + GRID_NS // 2) // GRID_NS * GRID_NS


class GilReader:
    """For one file. Slices of other origin, with no process event, are read as far as they go."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._owners: Numbering[_Owner] = Numbering()
        self._call_names: Numbering[str] = Numbering()
        self._tables: dict[str, list[Spans]] = defaultdict(list)
        self._stored: list[tuple[int | str, int, StoredProcess]] = []
        self._thread_names: dict[tuple[int | str, int | str], str] = {}

    def add_metadata(self, event: Event) -> None:
        if event.name == "thread_name":
            (args,) = _decode_names([event])
            self._thread_names[lane_id(event.pid), lane_id(event.tid)] = args.name
        elif event.name == events.PROCESS_EVENT:
            try:
                version = msgspec.json.decode(event.args, type=_Version, strict=False)
                if version.format > events.FORMAT_VERSION:
                    raise UnreadableError(self._path, "a newer gilmon wrote it; upgrade gilmon")
                stored = msgspec.json.decode(event.args, type=StoredProcess, strict=False)
            except msgspec.ValidationError as error:
                raise UnreadableError(self._path, f"its GIL data is damaged ({error})") from None
            rest, _ = event.rest_ns or (0, 0)
            start = int(_on_grid(events.nanoseconds(np.array([event.ts])) + rest)[0])
            self._stored.append((lane_id(event.pid), start, stored))

    def add(self, category: str | None, slices: list[Event]) -> None:
        if category == events.GIL:
            holds = [event for event in slices if event.name.startswith(events.HELD)]
            self._add_holds(holds)
            if len(holds) == len(slices):
                return
            slices = [event for event in slices if event.name.startswith(events.WAIT)]
        elif category != events.CALL and category not in _TABLES:
            return
        args = _decode_args(slices)
        spans = self._spans(slices, args)
        if category == events.CALL:
            names = self._call_names.of(event.name for event in slices)
            self._tables["calls"].append(replace(spans, label=names))
        else:
            label, value = [a.label for a in args], [a.run_queue_ns for a in args]
            table = _TABLES.get(category or "", "waits")
            self._tables[table].append(Spans.of(spans.thread, spans.start, spans.end, label, value))

    def _spans(self, slices: list[Event], args: list[SliceArgs]) -> Spans:
        owners = self._owners.of_rows(*lanes_of(slices), [a.tid for a in args])
        start, end = times_of(slices)
        if any(event.rest_ns for event in slices):
            rest = np.array([event.rest_ns or (0, 0) for event in slices])
            start, end = start + rest[:, 0], np.maximum(end + rest[:, 1], start + rest[:, 0])
        return Spans.of(owners, _on_grid(start), _on_grid(end))

    def _add_holds(self, slices: list[Event]) -> None:
        args = _decode_args(slices)
        spans = self._spans(slices, args)
        held = integers([-1 if a.held_ns is None else a.held_ns for a in args])
        held = np.where(held < 0, spans.duration, np.minimum(held, spans.duration))
        counts = integers([a.holds for a in args])
        self._tables["holds"].append(Spans.of(spans.thread, spans.start, spans.end, counts, held))

        blamed = [row for row, a in enumerate(args) if a.blame]
        texts = [args[row].blame for row in blamed]
        try:
            numbers = np.array(" ".join(texts).split(), np.int64).reshape(-1, 4).clip(0, 10**17)
            holds = spans[
                np.repeat(np.array(blamed, np.int64), [(t.count(" ") + 1) // 4 for t in texts])
            ]
            start = holds.start + numbers[:, 0]
        except (ValueError, OverflowError):
            raise UnreadableError(self._path, "the blame of its GIL slices is damaged") from None
        end = np.minimum(start + numbers[:, 1], holds.end)
        blame = Spans.of(
            holds.thread, start, end, numbers[:, 3], np.minimum(numbers[:, 2], end - start)
        )
        self._tables["blame"].append(blame[end > start])

    def processes(self, base_ns: int) -> list[tuple[int | str, Process]]:
        """Each process with the pid that its events carry."""
        slices = self._slices_by_pid(base_ns)
        recordings = Counter(pid for pid, _, _ in self._stored)
        result = []
        for pid, start, stored in self._stored:
            try:
                threads, sites = stored.restore_threads(start + base_ns), stored.restore_sites()
            except IndexError:
                raise UnreadableError(self._path, "its table of stacks is damaged") from None
            process = _bare_process(
                stored.facts, start + base_ns, stored.duration_ns, threads, sites
            )
            own = slices.get(pid, _Slices())
            self._fill(
                process, pid, stored.rows, own.during(process) if recordings[pid] > 1 else own
            )
            result.append((pid, process))
        for pid in (pid for pid in slices if pid not in recordings):
            process = _bare_process(
                ProcessFacts(pid if isinstance(pid, int) else 0), 0, 0, [], [Site()]
            )
            self._fill(process, pid, [], slices[pid])
            if len(spans := Spans.join([process.holds, process.waits])):
                process.start, process.end = int(spans.start.min()), int(spans.end.max())
                for thread in process.threads:
                    thread.start, thread.end = process.start, process.end
                result.append((pid, process))
        return result

    def _slices_by_pid(self, base_ns: int) -> dict[int | str, _Slices]:
        result: dict[int | str, _Slices] = defaultdict(_Slices)
        pids: Numbering[int | str] = Numbering()
        parts, indexes = [], []
        for pid, row, tid in self._owners.in_order():
            owners = result[lane_id(pid)].owners
            parts.append(pids.number(lane_id(pid)))
            indexes.append(len(owners))
            owners.append((lane_id(row), tid))
        part_of_owner, index_of_owner = integers(parts), integers(indexes)
        for name in list(self._tables):
            spans = Spans.join(self._tables.pop(name)).shifted(base_ns)
            part = part_of_owner[spans.thread]
            spans = replace(spans, thread=index_of_owner[spans.thread])
            for own, table in zip(result.values(), split(spans, part, len(result)), strict=True):
                own.tables[name] = table
        return dict(result)

    def _fill(self, process: Process, pid: int | str, rows: list[int], slices: _Slices) -> None:
        by_row: dict[int | str, int] = dict(zip(rows, range(len(process.threads)), strict=False))
        by_tid = {thread.tid: index for index, thread in enumerate(process.threads)}
        threads = []
        for row, tid in slices.owners:
            if row not in by_row and tid not in by_tid:
                by_tid[tid] = len(process.threads)
                name = self._thread_names.get((pid, row)) or self._thread_names.get((pid, tid), "")
                name = name.removesuffix(" GIL") or f"thread {tid}"
                process.threads.append(Thread(tid, name, process.start, process.end))
            threads.append(by_row[row] if row in by_row else by_tid[tid])
        thread_of_owner = integers(threads)
        for name, spans in slices.tables.items():
            setattr(process, name, replace(spans, thread=thread_of_owner[spans.thread]).by_start())
        process.call_names = self._call_names.in_order()
        process.activities = process.activities[process.activities.label <= max(Activity)]
        _complete_blame(process)


def _bare_process(
    facts: ProcessFacts, start: int, duration: int, threads: list[Thread], sites: list[Site]
) -> Process:
    nothing = Spans.empty()
    return Process(facts, start, start + duration, threads, sites, nothing, nothing, nothing)


def _complete_blame(process: Process) -> None:
    """What the file does not explain is unknown."""
    for name in ("waits", "blame"):
        spans = getattr(process, name)
        setattr(
            process, name, replace(spans, label=spans.label * (spans.label < len(process.sites)))
        )
    parts, rows = contended_parts(process.holds, process.waits)
    explained = hold_of(process.holds, process.blame)
    blame = [process.blame[explained >= 0], parts[~np.isin(rows, explained)]]
    process.blame = Spans.join(blame).by_start()
