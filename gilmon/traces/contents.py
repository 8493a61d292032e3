"""Reads a trace file or a spool folder into ranks."""

import contextlib
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from gilmon.errors import UnreadableError, pass_on_interruption, reason_of
from gilmon.model import Process, Rank, TorchEvents, tables_of
from gilmon.paths import rank_in_name
from gilmon.spool import notes
from gilmon.spool.folder import SpoolFolder
from gilmon.spool.reader import Spool
from gilmon.traces import events
from gilmon.traces.byte_stream import read_blocks
from gilmon.traces.chrome.reader import JsonTrace, Share, UnsharableError
from gilmon.traces.events import Event, EventSource, Pid, lane_id, lenient_arguments
from gilmon.traces.gil_reader import GilReader
from gilmon.traces.torch_reader import TorchReader, by_rank, joined, torch_edges
from gilmon.traces.wall_clock import ClockCorrection

if TYPE_CHECKING:
    from gilmon.blame.recording import Window

# Reading a smaller share of a file would take less time than starting a process for it.
SHARE_BYTES = 16 << 20
_NOT_EXPORTED = (
    "torch's events{} are missing. torch.profiler keeps them in memory until it stops, and either "
    "it never stopped, or their file was lost to a full disk or deleted."
)


class _RankInfo(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


@dataclass
class TraceFile:
    """Holds what a first reading of a file found, which a merge needs before it reads it again."""

    source: EventSource
    torch: TorchEvents = field(default_factory=TorchEvents)
    pids: set[Pid] = field(default_factory=set)
    has_gil_events: bool = False
    # `rank_of_pid` is filled only for a file of several ranks. Otherwise every pid belongs to
    # `rank`.
    rank_of_pid: dict[Pid, int | None] = field(default_factory=dict)
    rank: int | None = None
    # The correction has been applied to `torch`, but events that are read again still need it.
    correction: ClockCorrection | None = None

    def rank_of(self, pid: Pid) -> int | None:
        return self.rank_of_pid.get(pid, self.rank)


@dataclass
class Contents:
    ranks: list[Rank]
    files: list[TraceFile]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an OSError into an UnreadableError, which gives the reason in a sentence."""
    try:
        yield
    except OSError as error:
        pass_on_interruption(error)
        raise UnreadableError(path, reason_of(error)) from error


def open_events(path: Path) -> EventSource:
    start = next(read_blocks(path), b"")[:4096]
    # Every Perfetto trace begins with a line feed, its first field's tag; JSON may too.
    if start.startswith(b"\n") and any(byte < 9 for byte in start):
        # The import is deferred because the perfetto package is slow to load.
        from gilmon.traces.perfetto.reader import PerfettoTrace

        return PerfettoTrace(path)
    return JsonTrace(path)


def read_contents(source: Path | SpoolFolder, cores: int = 1) -> Contents:
    """Reads a trace or a recording.

    With more than one of `cores` it may start processes, which only gilmon's own commands may do.
    """
    if isinstance(source, SpoolFolder):
        return read_recording(source, source.torch_traces())
    with reading(source):
        file, processes = _read_file(source, cores)
    if file.source.truncated:
        notice = ("incomplete", f"{source} is cut off; this is what it had up to there.")
        for _, process in processes[:1]:
            process.facts.notices.append(notice)
        # In JSON the GIL's events come first, so they are whole if any of torch's follow.
        has_torch = any(map(len, tables_of(file.torch).values()))
        for _, process in processes:
            process.facts.is_partial |= not (has_torch and isinstance(file.source, JsonTrace))
    ranks = ranks_in_file(processes, file.torch, file.rank_of_pid, file.source.header, source)
    file.rank = None if file.rank_of_pid else ranks[0].number
    return Contents(ranks, [file])


def read_recording(
    folder: SpoolFolder, torch_traces: list[Path], window: "Window | None" = None
) -> Contents:
    # A report on a finished trace need not load the code that works out blame.
    from gilmon.blame.recording import read_folder

    folder.checked_manifest()
    with reading(folder.path):
        spool = Spool(folder.main)
    files = []
    notices = []
    errors = _wall_clock_errors(folder, spool)
    for path in torch_traces:
        try:
            with reading(path):
                file = _read_file(path)[0]
        except UnreadableError as error:
            notices.append(("incomplete", f"torch's events are missing: {error}"))
            continue
        file.correction = ClockCorrection.of(file.torch, *errors.get(path, (0, 0)))
        file.torch = file.correction.applied_to(file.torch) if file.correction else file.torch
        files.append(file)
    if window is None and (missing := errors.keys() - set(torch_traces)):
        some = (
            f" of {len(missing)} of its {len(errors)} cycles" if len(missing) < len(errors) else ""
        )
        notices.append(("incomplete", _NOT_EXPORTED.format(some)))
    torch = joined([file.torch for file in files])
    with reading(folder.path):
        processes = read_folder(folder, spool, window, torch_edges(torch))
    processes[0].facts.notices += notices
    ranks = ranks_of(processes)
    ranks[0].torch = torch
    for file in files:
        file.rank = ranks[0].number
    return Contents(ranks, files)


def _wall_clock_errors(folder: SpoolFolder, spool: Spool) -> dict[Path, tuple[int, int]]:
    """Returns, for the file of each of torch.profiler's cycles, how far the wall clock was ahead of
    the recording's clock when the cycle began and when it ended."""
    cycles = [c for c in spool.notes.of(notes.Cycle) if c.recording == spool.identity.recording]
    ends = {cycle.began: cycle.wall_offset for cycle in cycles if cycle.has_ended}
    return {
        folder.torch_trace(cycle.began): (
            cycle.wall_offset - spool.clock.offset,
            ends.get(cycle.began, spool.clock.last_offset) - spool.clock.offset,
        )
        for cycle in cycles
        if not cycle.has_ended
    }


def ranks_of(processes: list[Process]) -> list[Rank]:
    return _group([(p.facts.pid, p) for p in processes], TorchEvents(), _RankInfo())


def _read_file(path: Path, cores: int = 1) -> tuple[TraceFile, list[tuple[Pid, Process]]]:
    source = open_events(path)
    readers = min(cores, path.stat().st_size // SHARE_BYTES)
    shares = _scan_together(path, readers) if readers > 1 and isinstance(source, JsonTrace) else []
    (file, gil), *others = shares or [_scan(source)]
    for other, other_gil in others:
        gil.absorb(other_gil)
        file.pids |= other.pids
        file.rank_of_pid |= other.rank_of_pid
    file.torch = joined([file.torch, *(other.torch for other, _ in others)])
    processes = gil.processes(events.base_time(file.source.header))
    file.has_gil_events = bool(processes)
    return file, processes


def _scan_together(path: Path, readers: int) -> list[tuple[TraceFile, GilReader]]:
    """Scans the file in several processes at once.

    Returns an empty list if the file needs repair, or if the processes cannot be started.
    """
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
    from multiprocessing import get_context

    first, *others = (JsonTrace(path, Share(number, readers)) for number in range(readers))
    context = get_context("fork" if sys.platform == "linux" else None)
    with (
        contextlib.suppress(UnsharableError, BrokenExecutor, OSError, NotImplementedError),
        ProcessPoolExecutor(len(others), context, _exit_quietly_on_ctrl_c) as pool,
    ):
        scans = pool.map(_scan, others)
        return [_scan(first), *scans]
    return []


def _exit_quietly_on_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _scan(source: EventSource) -> tuple[TraceFile, GilReader]:
    file = TraceFile(source)
    gil = GilReader(source)
    torch = TorchReader(source)
    for batch in source.batches():
        slices: dict[str | None, list[Event]] = defaultdict(list)
        for event in batch:
            if event.ph == "X":
                slices[event.cat].append(event)
            elif event.ph == "M":
                gil.add_metadata(event)
                if event.name == events.RANK_EVENT:
                    (info,) = lenient_arguments(source, [event], _RankInfo)
                    file.rank_of_pid[lane_id(event.pid)] = info.rank
        file.pids.update({event.pid for event in batch})
        for category, same in slices.items():
            torch.add(category, same)
            gil.add(category, same)
    file.torch = torch.result(events.base_time(source.header))
    file.pids = set(map(lane_id, file.pids))
    return file, gil


def ranks_in_file(
    processes: list[tuple[Pid, Process]],
    torch: TorchEvents,
    rank_of_pid: dict[Pid, int | None],
    header: dict[str, Any],
    path: Path,
) -> list[Rank]:
    """Groups a file's processes into ranks. Each comes with the pid that its events carry."""
    try:
        info = msgspec.convert(header[events.RANK_KEY], _RankInfo, strict=False)
    except (KeyError, msgspec.ValidationError):
        info = _RankInfo()
    ranks = _group(
        processes, torch, info if info.rank is not None else _RankInfo(rank_in_name(path))
    )
    if rank_of_pid:
        shares = by_rank(torch, rank_of_pid)
        for rank in ranks:
            rank.torch = shares.get(rank.number, TorchEvents())
    return ranks


def _group(
    processes: list[tuple[Pid, Process]], torch: TorchEvents, default: _RankInfo
) -> list[Rank]:
    """Makes a rank of each training process and gives it the workers that descend from it."""
    ranks: list[Rank] = []
    rank_of_process: dict[tuple[str, int], Rank] = {}
    alone = sum(not process.facts.is_worker for _, process in processes) == 1
    for pid, process in sorted(
        processes, key=lambda item: (item[1].facts.is_worker, item[1].start)
    ):
        facts = process.facts
        rank = rank_of_process.get((facts.recording, facts.parent_pid)) if facts.is_worker else None
        if rank is None and ranks and (facts.is_worker or not facts.recording):
            rank = ranks[0]
        if rank is None:
            info = default if facts.rank is None and (alone or not facts.recording) else facts
            rank = Rank(
                info.rank, info.world_size, [], torch, pid if isinstance(pid, int) else None
            )
            ranks.append(rank)
        rank.processes.append(process)
        rank_of_process[facts.recording, facts.pid] = rank
    return ranks or [Rank(default.rank, default.world_size, [], torch)]
