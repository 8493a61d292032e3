"""Rebuilds processes from the slices that drawing.py laid out."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from gilmon.activities import FIRST_GROUP, Activity, Blocked
from gilmon.errors import UnreadableError
from gilmon.intervals import Numbering, contended_parts, hold_of, integers, split
from gilmon.model import (
    GRID_NS,
    NOBODY,
    Activities,
    Blame,
    Blocks,
    Calls,
    FoldedBlame,
    FoldedBlocks,
    FoldedWaits,
    Freezes,
    Holds,
    Ints,
    Process,
    ProcessFacts,
    Spans,
    Steps,
    Thread,
    Waits,
)
from gilmon.sites import Site
from gilmon.traces import events
from gilmon.traces.events import Event, EventSource, lane_id, lanes_of, lenient_arguments, times_of
from gilmon.traces.schema import (
    FOLDED_BLAME_COLUMNS,
    FOLDED_WAIT_COLUMNS,
    FREEZE_COLUMNS,
    BlockArgs,
    SliceArgs,
    StoredProcess,
)

_PIECE_COLUMNS = ("offset", "length", "held", "site")
_Columns = dict[str, Ints]
# A slice's owner is given by the event's pid and tid, and by the real thread id.
_Owner = tuple[int | str, int | str, int]


class _Version(msgspec.Struct):
    format: int


class _Name(msgspec.Struct):
    name: str = ""


@dataclass
class _Slices:
    """Holds the slices of one pid.

    The tables' `thread` columns index `owners`, each of which is a row and the real thread id.
    """

    owners: list[tuple[int | str, int]] = field(default_factory=list)
    tables: dict[str, Spans] = field(default_factory=dict)

    def during(self, process: Process) -> "_Slices":
        """Returns the slices that begin in this recording, for a pid that was traced repeatedly."""
        tables = {
            name: spans[(spans.start >= process.start) & (spans.start < process.end)]
            for name, spans in self.tables.items()
        }
        return _Slices(self.owners, tables)


def _on_grid(times: Ints) -> Ints:
    return (times + GRID_NS // 2) // GRID_NS * GRID_NS


class GilReader:
    """Gathers the GIL's events from one file.

    Slices that another tool wrote have no process event, and are read as far as possible.
    """

    def __init__(self, source: EventSource) -> None:
        self._source = source
        self._path = source.path
        self._owners: Numbering[_Owner] = Numbering()
        self._call_names: Numbering[str] = Numbering()
        self._tables: dict[str, list[Spans]] = defaultdict(list)
        self._stored: list[tuple[int | str, int, StoredProcess]] = []
        self._thread_names: dict[tuple[int | str, int | str], str] = {}

    def add_metadata(self, event: Event) -> None:
        if event.name == "thread_name":
            (args,) = lenient_arguments(self._source, [event], _Name)
            self._thread_names[lane_id(event.pid), lane_id(event.tid)] = args.name
        elif event.name == events.PROCESS_EVENT:
            try:
                (version,) = self._source.arguments([event], _Version)
                if version.format > events.FORMAT_VERSION:
                    raise UnreadableError(self._path, "a newer gilmon wrote it; upgrade gilmon")
                (stored,) = self._source.arguments([event], StoredProcess)
            except msgspec.ValidationError as error:
                raise UnreadableError(self._path, f"its GIL data is damaged ({error})") from None
            rest, _ = event.rest_ns or (0, 0)
            start = int(_on_grid(events.nanoseconds(np.array([event.ts])) + rest)[0])
            self._stored.append((lane_id(event.pid), start, stored))

    def add(self, category: str | None, slices: list[Event]) -> None:
        if category == events.GIL:
            # Comparing is quicker than a call, and most slices have the plain name.
            holds = [e for e in slices if e.name == events.HELD or e.name.startswith(events.HELD)]
            self._add_holds(holds)
            if len(holds) == len(slices):
                return
            spans, args = self._spans([e for e in slices if e.name.startswith(events.WAIT)])
            self._tables["waits"].append(Waits.of(**spans, site=[a.label for a in args]))
        elif category in (events.FOLDED, events.PAUSE):
            spans, args = self._spans(slices)
            sites = self._parse_numbers(spans, [a.sites for a in args], FOLDED_WAIT_COLUMNS)
            self._tables["folded_waits"].append(FoldedWaits(**sites[0] | sites[1]))
            blame = self._parse_numbers(spans, [a.blame for a in args], FOLDED_BLAME_COLUMNS)
            self._tables["folded_blame"].append(FoldedBlame(**blame[0] | blame[1]))
        elif category in (events.GC, events.ACTIVITY):
            spans, args = self._spans(slices)
            self._tables["activities"].append(Activities.of(**spans, kind=[a.label for a in args]))
        elif category == events.STEP:
            spans, args = self._spans(slices)
            numbers = [a.label for a in args]
            queued = [a.run_queue_ns for a in args]
            steps = Steps.of(
                **spans, number=numbers, run_queue=queued, cpu=[a.cpu_ns for a in args]
            )
            self._tables["steps"].append(steps)
        elif category == events.FREEZE:
            spans, args = self._spans(slices)
            spans["run_queue"] = integers([a.run_queue_ns for a in args])
            sites = self._parse_numbers(spans, [a.sites for a in args], FREEZE_COLUMNS)
            self._tables["freezes"].append(Freezes(**sites[0] | sites[1]))
        elif category == events.BLOCKED:
            self._add_blocks(slices)
        elif category == events.CALL:
            names = self._call_names.of(event.name for event in slices)
            self._tables["calls"].append(Calls(**self._spans(slices)[0], name=names))

    def _spans(self, slices: list[Event]) -> tuple[_Columns, list[SliceArgs]]:
        args = lenient_arguments(self._source, slices, SliceArgs)
        return self._placed(slices, [a.tid for a in args]), args

    def _placed(self, slices: list[Event], tids: list[int]) -> _Columns:
        owners = self._owners.of_rows(*lanes_of(slices), tids)
        start, end = times_of(slices)
        if [event for event in slices if event.rest_ns]:
            rest = np.array([event.rest_ns or (0, 0) for event in slices])
            start, end = start + rest[:, 0], np.maximum(end + rest[:, 1], start + rest[:, 0])
        return {"thread": owners, "start": _on_grid(start), "end": _on_grid(end)}

    def _parse_numbers(
        self, spans: _Columns, texts: list[str], names: tuple[str, ...]
    ) -> tuple[_Columns, _Columns]:
        """Parses the rows that the slices' texts list. Returns each row's slice and its numbers."""
        rows = [row for row, text in enumerate(texts) if text]
        texts = [texts[row] for row in rows]
        counts = [(text.count(" ") + 1) // len(names) for text in texts]
        try:
            numbers = np.array(" ".join(texts).split(), np.int64).reshape(sum(counts), len(names))
        except (ValueError, OverflowError):
            raise UnreadableError(self._path, "the blame of its GIL slices is damaged") from None
        owner = np.repeat(integers(rows), integers(counts))
        own = dict(zip(names, numbers.clip(0, 10**17).T, strict=True))
        return {name: column[owner] for name, column in spans.items()}, own

    def _add_holds(self, slices: list[Event]) -> None:
        spans, args = self._spans(slices)
        held = integers([-1 if a.held_ns is None else a.held_ns for a in args])
        duration = spans["end"] - spans["start"]
        held = np.where(held < 0, duration, np.minimum(held, duration))
        counts = integers([a.holds for a in args])
        self._tables["holds"].append(Holds(**spans, held=held, count=counts))

        holds, pieces = self._parse_numbers(spans, [a.blame for a in args], _PIECE_COLUMNS)
        start = holds["start"] + pieces["offset"]
        end = np.minimum(start + pieces["length"], holds["end"])
        held = np.minimum(pieces["held"], end - start)
        blame = Blame(holds["thread"], start, end, held, pieces["site"])
        self._tables["blame"].append(blame[end > start])

    def _add_blocks(self, slices: list[Event]) -> None:
        args = lenient_arguments(self._source, slices, BlockArgs)
        rows = FoldedBlocks.of(
            **self._placed(slices, [a.tid for a in args]),
            kind=[a.kind for a in args],
            site=[a.label for a in args],
            waker=[NOBODY if a.waker is None else a.waker for a in args],
            lag=[a.lag_ns for a in args],
            count=[a.blocks for a in args],
            blocked=[a.blocked_ns for a in args],
        )
        rows = replace(rows, blocked=np.minimum(rows.blocked, rows.duration))
        rows = rows[rows.kind <= max(Blocked)]
        self._tables["blocks"].append(Blocks.join([rows[rows.count == 0]]))
        self._tables["folded_blocks"].append(rows[rows.count != 0])

    def absorb(self, other: "GilReader") -> None:
        """Takes over what another reader has read of the same file."""
        owners = self._owners.of(other._owners.in_order())
        names = self._call_names.of(other._call_names.in_order())
        for key, tables in other._tables.items():
            table = type(tables[0]).join(tables)
            table = replace(table, thread=owners[table.thread])
            if isinstance(table, Calls):
                table = replace(table, name=names[table.name])
            self._tables[key].append(table)
        self._stored += other._stored
        self._thread_names |= other._thread_names

    def processes(self, base_ns: int) -> list[tuple[int | str, Process]]:
        """Returns each process with the pid that its events carry."""
        slices = self._slices_by_pid(base_ns)
        recordings = Counter(pid for pid, _, _ in self._stored)
        result = []
        for pid, start, stored in self._stored:
            try:
                sites = stored.restore_sites()
            except IndexError:
                raise UnreadableError(self._path, "its table of stacks is damaged") from None
            began = start + base_ns
            threads = [thread.shifted(began) for thread in stored.threads]
            process = Process(stored.facts, began, began + stored.duration_ns, threads, sites)
            own = slices.get(pid, _Slices())
            self._fill(
                process, pid, stored.rows, own.during(process) if recordings[pid] > 1 else own
            )
            result.append((pid, process))
        for pid in (pid for pid in slices if pid not in recordings):
            process = Process(ProcessFacts(pid if isinstance(pid, int) else 0), 0, 0, [], [Site()])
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
        parts = []
        indexes = []
        for pid, row, tid in self._owners.in_order():
            owners = result[lane_id(pid)].owners
            parts.append(pids.number(lane_id(pid)))
            indexes.append(len(owners))
            owners.append((lane_id(row), tid))
        part_of_owner = integers(parts)
        index_of_owner = integers(indexes)
        for name in list(self._tables):
            batches = self._tables.pop(name)
            spans = type(batches[0]).join(batches).shifted(base_ns)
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
        kind, groups = process.activities.kind, len(process.facts.groups)
        is_group = (kind >= FIRST_GROUP) & (kind < FIRST_GROUP + groups)
        process.activities = process.activities[(kind <= max(Activity)) | is_group]
        _complete_blame(process)


def _complete_blame(process: Process) -> None:
    """Marks as unknown every waker, site and contended hold that the file does not explain."""
    for name in ("blocks", "folded_blocks"):
        table = getattr(process, name)
        is_known = (table.kind == Blocked.WORKER) | (table.waker < len(process.threads))
        setattr(process, name, replace(table, waker=np.where(is_known, table.waker, NOBODY)))
    for name in (
        "waits",
        "blame",
        "folded_waits",
        "folded_blame",
        "blocks",
        "folded_blocks",
        "freezes",
    ):
        table = getattr(process, name)
        setattr(process, name, replace(table, site=table.site * (table.site < len(process.sites))))
    process.folded_blame = process.folded_blame[process.folded_blame.holder < len(process.threads)]
    parts, rows = contended_parts(process.holds, process.waits)
    explained = hold_of(process.holds, process.blame)
    blame = [process.blame[explained >= 0], parts[~np.isin(rows, explained)]]
    pieces = Blame.join(blame).by_start()
    # In an edited file, one thread's holds may overlap and hide one another.
    process.blame = pieces[hold_of(process.holds, pieces) >= 0]
