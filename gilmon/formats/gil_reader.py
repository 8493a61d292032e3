"""Rebuilds processes from the events that gil_events.py wrote."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from gilmon.errors import UnreadableError
from gilmon.formats import events
from gilmon.formats.columns import Numbering, args_decoder, spans_of
from gilmon.formats.events import Event, lane_id
from gilmon.formats.schema import SliceArgs, StoredProcess
from gilmon.intervals import contended_parts, hold_of
from gilmon.model import GRID_NS, Activity, Ints, Process, ProcessFacts, Site, Spans, Thread

_decode_args = args_decoder(SliceArgs)
_TABLES = {events.GC: "activities", events.ACTIVITY: "activities", events.STEP: "steps"}
# Whose slice it is: the event's pid and tid, and the real thread id.
_Owner = tuple[int | str, int | str, int]


class _Version(msgspec.Struct):
    format: int


class _Name(msgspec.Struct):
    name: str = ""


_decode_names = args_decoder(_Name)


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
            self._thread_names[lane_id(event.pid), lane_id(event.tid)] = _decode_names([event])[
                0
            ].name
        elif event.name == events.PROCESS_EVENT:
            try:
                version = msgspec.json.decode(event.args, type=_Version, strict=False)
                if version.format > events.FORMAT_VERSION:
                    raise UnreadableError(self._path, "a newer gilmon wrote it; upgrade gilmon")
                stored = msgspec.json.decode(event.args, type=StoredProcess, strict=False)
            except msgspec.ValidationError as error:
                raise UnreadableError(self._path, f"its GIL data is damaged ({error})") from None
            start = int(_on_grid(events.nanoseconds(np.array([event.ts])))[0])
            self._stored.append((lane_id(event.pid), start, stored))

    def add(self, category: str | None, slices: list[Event]) -> None:
        if category == events.GIL:
            self._add_holds([event for event in slices if event.name.startswith(events.HELD)])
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
        spans = spans_of(slices, Numbering())
        owners = self._owners.of((e.pid, e.tid, a.tid) for e, a in zip(slices, args, strict=True))
        return Spans.of(owners, _on_grid(spans.start), _on_grid(spans.end))

    def _add_holds(self, slices: list[Event]) -> None:
        args = _decode_args(slices)
        spans = self._spans(slices, args)
        held = np.array([-1 if a.held_ns is None else a.held_ns for a in args], np.int64)
        held = np.where(held < 0, spans.duration, np.minimum(held, spans.duration))
        counts = [a.holds for a in args]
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
        tables = {name: Spans.join(parts).shifted(base_ns) for name, parts in self._tables.items()}
        owners = [(lane_id(pid), lane_id(row), tid) for pid, row, tid in self._owners.in_order()]
        result = []
        for pid, start, stored in self._stored:
            try:
                threads, sites = stored.restore_threads(start + base_ns), stored.restore_sites()
            except IndexError:
                raise UnreadableError(self._path, "its table of stacks is damaged") from None
            process = _bare_process(
                stored.facts, start + base_ns, stored.duration_ns, threads, sites
            )
            result.append((pid, self._fill(process, pid, stored.rows, owners, tables)))
        described = {pid for pid, _ in result}
        for pid in dict.fromkeys(pid for pid, _, _ in owners if pid not in described):
            process = _bare_process(
                ProcessFacts(pid if isinstance(pid, int) else 0), 0, 0, [], [Site()]
            )
            self._fill(process, pid, [], owners, tables)
            if len(slices := Spans.join([process.holds, process.waits])):
                process.start, process.end = int(slices.start.min()), int(slices.end.max())
                for thread in process.threads:
                    thread.start, thread.end = process.start, process.end
                result.append((pid, process))
        return result

    def _fill(
        self,
        process: Process,
        pid: int | str,
        rows: list[int],
        owners: list[_Owner],
        tables: dict[str, Spans],
    ) -> Process:
        by_row: dict[int | str, int] = dict(zip(rows, range(len(process.threads)), strict=False))
        by_tid = {thread.tid: index for index, thread in enumerate(process.threads)}
        threads = np.full(len(owners), -1)
        for number, (owner_pid, row, tid) in enumerate(owners):
            if owner_pid != pid:
                continue
            if row not in by_row and tid not in by_tid:
                by_tid[tid] = len(process.threads)
                name = self._thread_names.get((pid, row)) or self._thread_names.get((pid, tid), "")
                name = name.removesuffix(" GIL") or f"thread {tid}"
                process.threads.append(Thread(tid, name, process.start, process.end))
            threads[number] = by_row[row] if row in by_row else by_tid[tid]
        for name, spans in tables.items():
            own = replace(spans, thread=threads[spans.thread])
            wanted = own.thread >= 0
            if sum(pid == other for other, _, _ in self._stored) > 1:  # Traced more than once.
                wanted &= (own.start >= process.start) & (own.start < process.end)
            setattr(process, name, own[wanted].by_start())
        process.call_names = self._call_names.in_order()
        process.activities = process.activities[process.activities.label <= max(Activity)]
        _complete_blame(process)
        return process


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
