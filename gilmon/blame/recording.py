"""Runs the engine over a finished recording, and adds what its notes say of each process."""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gilmon.blame.engine import Engine
from gilmon.blame.names import RUST_SYMBOL, readable
from gilmon.blame.stacks import Stacks
from gilmon.blame.threads import parse_cpu_list
from gilmon.errors import UnreadableError
from gilmon.intervals import FOREVER
from gilmon.messages import progress
from gilmon.model import GRID_NS, Experiments, Ints, Process, ProcessFacts, Standstill, Time
from gilmon.spool import notes
from gilmon.spool.folder import SpoolFolder
from gilmon.spool.reader import EmptyError, Spool

# Processes that are killed together last wrote within this of one another.
_OUTLIVES_NS = 250_000_000
_NOTABLY_MISSED = 0.02


@dataclass(frozen=True)
class Window:
    start: int = 0
    end: int = FOREVER


def read_folder(
    folder: SpoolFolder, spool: Spool, window: Window | None, torch_edges: dict[int, Ints]
) -> list[Process]:
    """Returns the traced process, which wrote `spool`, followed by its children.

    A `window` selects a part of a recording that is still going on. `torch_edges` has, by thread
    id, the times at which torch's events began and ended.
    """
    manifest = folder.checked_manifest()
    if isinstance(visited := manifest.get("visited"), dict):
        return _read_visit(folder, visited, spool)
    since = until = 0
    with contextlib.suppress(KeyError, msgspec.ValidationError):
        wanted = msgspec.convert(manifest["wanted_ns"], tuple[Time, Time])
        since, until = (time + spool.clock.offset for time in wanted)
        window = window or Window(min(max(since, 0), FOREVER), min(max(until, 0), FOREVER))
    main = read_process(spool, window, torch_edges)
    main.facts.is_dump = until > 0
    # The stall for which a monitor made this dump has rolled out of its recording.
    main.facts.is_partial |= 0 < until < spool.clock.start
    if isinstance(lost := manifest.get("lost"), str):
        main.facts.notices.append(("incomplete", lost))
    if not main.facts.complete:
        # The folder is kept where the disk, and not the program, gave out.
        main.facts.terminated = folder.owner_has_died() and not folder.is_kept
        main.facts.is_partial |= folder.is_kept
    may_survive = manifest.get("is_orphaned") or not main.facts.complete
    surviving_forks = set(folder.plain_forks() if may_survive else [])
    children = []
    for path in folder.children():
        try:
            child = read_process(Spool(path, spool.clock)) if path in surviving_forks else None
            if child is not None and child.end > main.end + _OUTLIVES_NS:
                child.facts.is_worker = False  # The child is a daemon, so it is the program now.
                child.facts.terminated = not child.facts.complete and folder.is_abandoned()
            elif child is None or not (child.facts.complete and child.end <= main.end):
                within = Window(main.start, FOREVER if surviving_forks else main.end)
                child = read_process(Spool(path, spool.clock), within)
        except (EmptyError, FileNotFoundError):
            # The child ended before it recorded anything, or went on to a trace of its own.
            continue
        except UnreadableError as error:
            main.facts.notices.append(("incomplete", f"A child process is left out: {error}"))
            main.facts.is_partial = True
            continue
        if child.end > child.start or child.facts.is_partial:
            children.append(child)
    return [main, *sorted(children, key=lambda process: process.start)]


def _read_visit(folder: SpoolFolder, visited: dict[str, Any], first: Spool) -> list[Process]:
    """Reads a recording that `gilmon attach` could not turn into a trace.

    Only that command knew what each process was, and it left this in `visited`.
    """
    processes = []
    for path in (folder.main, *folder.children()):
        spool = Spool(path, first.clock)
        with contextlib.suppress(KeyError, TypeError, msgspec.ValidationError):
            known = visited[path.name]
            identity = msgspec.to_builtins(spool.identity) | known["process"]
            spool.identity = msgspec.convert(identity, notes.Process)
            if known["rank"] is not None:
                spool.notes.of(notes.Rank).append(msgspec.convert(known["rank"], notes.Rank))
        processes.append(read_process(spool))
    return processes


def read_process(
    spool: Spool, window: Window | None = None, torch_edges: dict[int, Ints] | None = None
) -> Process:
    stop = spool.notes.last(notes.Stop)
    facts = process_facts(spool)
    is_full = bool(spool.notes.of(notes.Full))
    facts.complete = stop is not None or window is not None or is_full
    # A spool that is still being written may end inside a chunk, but not long before the window.
    lacks_time = window is None or spool.clock.end + _OUTLIVES_NS < window.end < FOREVER
    facts.is_partial = stop is None and (spool.is_behind or (spool.is_cut_off and lacks_time))
    window = window or Window()
    facts.is_partial |= is_full or (
        bool(spool.notes.of(notes.Lost)) and window.start < spool.clock.start
    )
    start = max(spool.clock.start, window.start // GRID_NS * GRID_NS)
    end = spool.clock.time(stop.ticks) if stop else spool.clock.end
    engine = Engine(spool, facts, start, torch_edges or {})
    with progress("Reading GIL events", spool.unread_bytes()) as advance:
        engine.advance(max(min(end, window.end // GRID_NS * GRID_NS), start), advance)
    process = engine.process()
    facts.hang_times = [max(spool.clock.time(hang.ticks) - start, 0) for hang in _hangs(spool)]
    _note_last_seen(spool, process)
    _note_missed(spool, process)
    _note_quota(spool, process)
    _note_standstill(spool, process)
    if kinds := spool.unknown_kinds:
        message = (
            f"The recording has records of a kind that this gilmon does not know "
            f"({', '.join(kinds[:5])}), and they are left out. Upgrade gilmon to read them."
        )
        facts.notices.append(("incomplete", message))
    return process


def process_facts(spool: Spool) -> ProcessFacts:
    identity = spool.identity
    stop = spool.notes.last(notes.Stop)
    facts = ProcessFacts(
        pid=identity.pid,
        name=identity.name,
        parent_pid=identity.parent_pid,
        host=identity.host,
        recording=identity.recording,
        is_worker=identity.is_worker,
        python=identity.python,
        gil_disabled=identity.gil_disabled,
        records_pauses=identity.records_pauses,
        switch_interval_ns=(stop or identity).switch_interval_ns,
        dropped_events=spool.dropped,
        error=stop.error if stop else "",
        is_whole_program=identity.is_whole_program,
        is_attached=identity.is_attached,
        is_sampled=identity.is_sampled,
        uses_device=bool(spool.notes.of(notes.Device)),
        native_threads=_most_native_threads(spool.notes.of(notes.Team)),
        hangs=[_readable_diagnosis(hang.text, identity.package) for hang in _hangs(spool)],
        notices=list(dict.fromkeys((n.kind, n.message) for n in spool.notes.of(notes.Notice))),
    )
    if rank := spool.notes.last(notes.Rank):
        facts.rank = rank.rank
        facts.world_size = rank.world_size
        facts.backend = rank.backend
        facts.is_worker = False
    if tried := spool.notes.last(notes.Experiments):
        facts.experiments = Experiments(tried.results, tried.steps_needed)
    facts.has_frozen_objects = bool(spool.notes.of(notes.Frozen))
    groups = {note.number: note.ranks for note in spool.notes.of(notes.Group)}
    facts.groups = [groups.get(number, []) for number in range(len(groups))]
    readings = spool.notes.of(notes.Scheduler)
    if readings := [reading for reading in readings if reading.tid == facts.pid] or readings:
        facts.cpus = parse_cpu_list(readings[-1].cpus)
    if slots := [note.slots.bit_length() for note in spool.notes.of(notes.Descriptors)]:
        facts.descriptor_doublings = max(slots) - min(slots)
    return facts


def _hangs(spool: Spool) -> list[notes.Hang]:
    return [h for h in spool.notes.of(notes.Hang) if spool.identity.is_attached or not h.by_visitor]


def _most_native_threads(teams: list[notes.Team]) -> dict[str, int]:
    """Returns the threads by library, from the count that found the most threads.

    Of equal counts it takes the last, because by then the most threads had been traced to a
    library.
    """
    counts: dict[int, dict[str, int]] = defaultdict(dict)
    for team in teams:
        counts[team.ticks][team.library] = team.threads
    return max(reversed(counts.values()), key=lambda count: sum(count.values()), default={})


def _readable_diagnosis(diagnosis: str, package: str) -> str:
    """Returns the diagnosis without the frames of `gilmon run`, and with Rust's names demangled."""
    launcher = rf"(?m)^    .*\({re.escape(package)}/cli/.*\n(    .*\n)*"
    return RUST_SYMBOL.sub(lambda found: readable(found[0]), re.sub(launcher, "", diagnosis))


def _note_missed(spool: Spool, process: Process) -> None:
    missed = [
        n.ns for n in spool.notes.of(notes.Missed) if spool.clock.time(n.ticks) > process.start
    ]
    process.facts.missed_ns = sum(missed)
    if (share := sum(missed) / max(process.end - process.start, 1)) >= _NOTABLY_MISSED:
        message = (
            f"For {min(share, 1):.0%} of the time, sampling process {process.facts.pid} could not "
            "keep up or could not tell who waited, so its waits are too low."
        )
        process.facts.notices.append(("incomplete", message))


def _note_quota(spool: Spool, process: Process) -> None:
    readings = spool.notes.of(notes.Quota)
    if not readings or not (last := readings[-1]).quota_us or not last.period_us:
        return
    times = spool.clock.times([reading.ticks for reading in readings]) - process.start
    counts = [reading.throttled_periods for reading in readings]
    length = max(process.end - process.start, 1)
    before, after = np.interp((0, length), times, counts).tolist()
    process.facts.cpu_quota = last.quota_us / last.period_us
    process.facts.throttled_share = min(max(after - before, 0) * last.period_us * 1000 / length, 1)


def _note_standstill(spool: Spool, process: Process) -> None:
    """Applies only to an attached recording. The program's own spools get the same notes, which are
    not meant for them."""
    if spool.identity.is_attached and (note := spool.notes.last(notes.Standstill)) and note.text:
        process.facts.standstill = Standstill(
            note.name,
            note.ns + max(process.end - spool.clock.time(note.ticks), 0),
            Stacks(spool).python(note.stack),
            _readable_diagnosis(note.text, spool.identity.package),
        )


def _note_last_seen(spool: Spool, process: Process) -> None:
    stacks = Stacks(spool)
    by_tid = {thread.tid: thread for thread in process.threads}
    last_step = int(process.steps.end[-1]) if len(process.steps) else process.start
    for note in spool.notes.of(notes.Whereabouts):
        if note.tid in by_tid and last_step < spool.clock.time(note.ticks) <= process.end:
            by_tid[note.tid].last_seen = stacks.python(note.stack)
    stop = spool.notes.last(notes.Stop)
    if stop and stop.traceback and stop.tid in by_tid:
        by_tid[stop.tid].last_seen = stacks.frames(stop.traceback)
