"""Reads a trace file or a spool folder into ranks."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gilmon.blame.recording import Window, read_folder
from gilmon.errors import UnreadableError, pass_on_interruption, reason_of
from gilmon.model import Process, Rank, TorchEvents
from gilmon.paths import rank_in_name
from gilmon.spool.folder import SpoolFolder
from gilmon.traces import events
from gilmon.traces.byte_stream import read_blocks
from gilmon.traces.chrome.reader import JsonTrace
from gilmon.traces.columns import args_decoder
from gilmon.traces.events import Event, EventSource, lane_id
from gilmon.traces.gil_reader import GilReader
from gilmon.traces.torch_reader import TorchReader, by_rank

Pid = int | str


class _RankInfo(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


_decode_rank = args_decoder(_RankInfo)


@dataclass
class TraceFile:
    """A file that has been read once, with what a merge must know before it reads it again."""

    source: EventSource
    pids: set[Pid] = field(default_factory=set)
    has_gil_events: bool = False
    # Only in a file of several ranks; otherwise `rank` is everyone's.
    rank_of_pid: dict[Pid, int | None] = field(default_factory=dict)
    rank: int | None = None


@dataclass
class Contents:
    ranks: list[Rank]
    files: list[TraceFile]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read into a sentence."""
    try:
        yield
    except OSError as error:
        pass_on_interruption(error)
        raise UnreadableError(path, reason_of(error)) from error


def open_events(path: Path) -> EventSource:
    blocks = read_blocks(path)
    start = next(blocks)[:4096]
    del blocks
    # Every Perfetto trace begins with a line feed, its first field's tag; JSON may too.
    if start.startswith(b"\n") and any(byte < 9 for byte in start):
        from gilmon.traces.perfetto.reader import PerfettoTrace

        return PerfettoTrace(path)
    return JsonTrace(path)


def read_contents(source: Path | SpoolFolder) -> Contents:
    if isinstance(source, SpoolFolder):
        return read_recording(source, source.torch_traces())
    torch = TorchReader()
    with reading(source):
        file, processes = _read_file(source, torch)
    info = _rank_info(file)
    if file.source.truncated:
        notice = ("incomplete", f"{source} is cut off; this is what it had up to there.")
        for _, process in processes[:1]:
            process.facts.notices.append(notice)
    ranks = _group(processes, torch.result(), info)
    if file.rank_of_pid:
        shares = by_rank(ranks[0].torch, file.rank_of_pid)
        for rank in ranks:
            rank.torch = shares.get(rank.number, TorchEvents())
    else:
        file.rank = ranks[0].number
    return Contents(ranks, [file])


def read_recording(
    folder: SpoolFolder, torch_traces: list[Path], window: Window | None = None
) -> Contents:
    with reading(folder.path):
        processes = read_folder(folder, window)
    torch, files = TorchReader(), []
    for path in torch_traces:
        try:
            with reading(path):
                files.append(_read_file(path, torch)[0])
        except UnreadableError as error:
            torch.end_file(0)
            processes[0].facts.notices.append(
                ("incomplete", f"torch's events are missing: {error}")
            )
    ranks = _group([(p.facts.pid, p) for p in processes], torch.result(), _RankInfo())
    for rank in ranks[1:]:
        rank.torch = TorchEvents()
    for file in files:
        file.rank = ranks[0].number
    return Contents(ranks, files)


def _read_file(path: Path, torch: TorchReader) -> tuple[TraceFile, list[tuple[Pid, Process]]]:
    file, gil = TraceFile(open_events(path)), GilReader(path)
    for batch in file.source.batches():
        slices: dict[str | None, list[Event]] = defaultdict(list)
        for event in batch.events:
            if event.ph == "X":
                slices[event.cat].append(event)
            elif event.ph == "M":
                gil.add_metadata(event)
                if event.name == events.RANK_EVENT:
                    file.rank_of_pid[lane_id(event.pid)] = _decode_rank([event])[0].rank
        file.pids.update({event.pid for event in batch.events})
        for category, same in slices.items():
            torch.add(category, same)
            gil.add(category, same)
    base_ns = events.base_time(file.source.header)
    torch.end_file(base_ns)
    processes = gil.processes(base_ns)
    file.has_gil_events = bool(processes)
    file.pids = set(map(lane_id, file.pids))
    return file, processes


def _rank_info(file: TraceFile) -> _RankInfo:
    try:
        info = msgspec.convert(file.source.header[events.RANK_KEY], _RankInfo, strict=False)
    except (KeyError, msgspec.ValidationError):
        info = _RankInfo()
    return info if info.rank is not None else _RankInfo(rank_in_name(file.source.path))


def _group(
    processes: list[tuple[Pid, Process]], torch: TorchEvents, default: _RankInfo
) -> list[Rank]:
    """Makes a rank of each training process and gives it the workers that descend from it."""
    ranks: list[Rank] = []
    family: dict[tuple[str, int], Rank] = {}
    alone = sum(not process.facts.is_worker for _, process in processes) == 1
    for pid, process in sorted(
        processes, key=lambda item: (item[1].facts.is_worker, item[1].start)
    ):
        facts = process.facts
        rank = family.get((facts.recording, facts.parent_pid)) if facts.is_worker else None
        if rank is None and ranks and (facts.is_worker or not facts.recording):
            rank = ranks[0]
        if rank is None:
            info = default if facts.rank is None and (alone or not facts.recording) else facts
            rank = Rank(
                info.rank, info.world_size, [], torch, pid if isinstance(pid, int) else None
            )
            ranks.append(rank)
        rank.processes.append(process)
        family[facts.recording, facts.pid] = rank
    return ranks or [Rank(default.rank, default.world_size, [], torch)]
