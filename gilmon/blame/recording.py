"""Builds the model of a process from its spool."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gilmon.activities import COLLECTIONS, Activity
from gilmon.blame import attribution, marks, pairing
from gilmon.blame.calls import Calls
from gilmon.blame.stacks import SiteTable, Stacks
from gilmon.blame.threads import Threads, parse_cpu_list
from gilmon.errors import UnreadableError
from gilmon.intervals import FOREVER, Coverage, contended_parts, run_starts
from gilmon.messages import progress
from gilmon.model import GRID_NS, NativeFrame, Process, ProcessFacts, Site, Spans
from gilmon.spool import layout, notes
from gilmon.spool.folder import SpoolFolder
from gilmon.spool.reader import Events, Spool

_FORK = NativeFrame("fork", "libc.so.6")
# Processes that are killed together last wrote within this of one another.
_OUTLIVES_NS = 250_000_000


@dataclass(frozen=True)
class Window:
    start: int = 0
    end: int = FOREVER


def read_folder(folder: SpoolFolder, window: Window | None = None) -> list[Process]:
    """The traced process, then its children. A `window` is cut from a recording that goes on."""
    since = folder.manifest().get("since")
    if window is None and isinstance(since, int):
        window = Window(min(max(since, 0), FOREVER))
    main = read_process(folder.main, window)
    manifest = folder.manifest()
    if isinstance(lost := manifest.get("lost"), str):
        main.facts.notices.append(("incomplete", lost))
    # The folder is renamed where the disk, and not the program, gave out.
    has_died = folder.owner_has_died() and not folder.path.name.endswith("-kept")
    main.facts.terminated = has_died and not main.facts.complete
    heirs = folder.plain_forks() if manifest.get("is_orphaned") or not main.facts.complete else []
    processes = [main]
    for path in folder.children():
        try:
            child = read_process(path) if path in heirs else None
            if child is not None and child.end > main.end + _OUTLIVES_NS:
                child.facts.is_worker = False  # A daemon: it is the program now.
                child.facts.terminated = not child.facts.complete and folder.is_abandoned()
            else:
                child = read_process(path, Window(main.start, FOREVER if heirs else main.end))
        except (UnreadableError, FileNotFoundError):
            continue  # It ended before it recorded anything, or went on to a trace of its own.
        if child.end > child.start:
            processes.append(child)
    processes[1:] = sorted(processes[1:], key=lambda process: process.start)
    return processes


def read_process(path: Path, window: Window | None = None) -> Process:
    spool = Spool(path)
    identity, stop = spool.notes.last(notes.Process), spool.notes.last(notes.Stop)
    if identity is None:
        raise UnreadableError(path, "its beginning is damaged")
    facts = _facts(spool, identity, stop)
    facts.complete = stop is not None or window is not None
    window = window or Window()
    start = max(spool.clock.start, window.start // GRID_NS * GRID_NS)
    end = spool.clock.time(stop.ticks) if stop else spool.clock.end
    end = max(min(end, window.end // GRID_NS * GRID_NS), start)

    holds, waits = _holds_and_waits(spool, start, end)
    all_marks = marks.Marks.read(spool)
    activities = Spans.join(
        [marks.activities(all_marks, start, end), _muted(spool, start, end)]
    ).by_start()
    steps, facts.explicit_steps = marks.steps(all_marks, activities, spool.clock.start)
    # A window that a profiler opened in `step()` begins just after the step does.
    steps = steps[(steps.end > start) & (steps.end <= end)]
    steps = replace(steps, start=np.maximum(steps.start, start))
    threads = Threads(spool, np.concatenate((holds.thread, waits.thread, steps.thread)), start, end)
    holds, waits, activities, steps = map(threads.indexed, (holds, waits, activities, steps))
    threads.fit_lives(Spans.join([holds, waits]))

    stacks, table = Stacks(spool.notes, identity, spool.clock.start), SiteTable()
    calls = Calls(all_marks, spool.notes, stacks) if identity.calls else None
    process = Process(
        facts,
        start,
        end,
        threads.threads,
        table.sites,
        holds,
        waits,
        Spans.empty(),
        activities,
        steps,
    )
    process.waits = _with_wait_sites(spool, waits, stacks, table)
    process.blame = _blame(spool, process, stacks, table, calls)
    process.activities = marks.with_fewer_collections(process.activities)
    if calls:
        slices, process.call_names = calls.slices(start, end)
        process.calls = threads.indexed(slices)
    _note_last_seen(spool, process, stacks)
    return process


def _facts(spool: Spool, identity: notes.Process, stop: notes.Stop | None) -> ProcessFacts:
    facts = ProcessFacts(
        pid=identity.pid,
        name=identity.name,
        parent_pid=identity.parent_pid,
        host=identity.host,
        recording=identity.recording,
        is_worker=identity.is_worker,
        gil_disabled=identity.gil_disabled,
        switch_interval_ns=(stop or identity).switch_interval_ns,
        dropped_events=spool.dropped,
        error=stop.error if stop else "",
        hangs=[hang.text for hang in spool.notes.of(notes.Hang)],
        notices=list(dict.fromkeys((n.kind, n.message) for n in spool.notes.of(notes.Notice))),
    )
    if rank := spool.notes.last(notes.Rank):
        facts.rank, facts.world_size, facts.backend = rank.rank, rank.world_size, rank.backend
        facts.is_worker = False
    readings = spool.notes.of(notes.Scheduler)
    if readings := [reading for reading in readings if reading.tid == facts.pid] or readings:
        facts.cpus = parse_cpu_list(readings[-1].cpus)
    if slots := [note.slots.bit_length() for note in spool.notes.of(notes.Descriptors)]:
        facts.descriptor_doublings = max(slots) - min(slots)
    return facts


def _holds_and_waits(spool: Spool, start: int, end: int) -> tuple[Spans, Spans]:
    chunks = spool.event_chunks(start, end)
    count = sum(chunk.size for chunk in chunks) // 4
    with progress("Reading GIL events", count) as advance:

        def blocks() -> Iterator[Events]:
            for block in spool.event_blocks(chunks):
                yield block
                advance(len(block.time))

        return pairing.pair_events(blocks(), start, end, fold=count // 2 > pairing.HOLD_BUDGET)


def _muted(spool: Spool, start: int, end: int) -> Spans:
    muted = spool.notes.of(notes.Muted)
    began, ended = (
        np.clip(spool.clock.times([getattr(m, at) for m in muted]), start, end)
        for at in ("began", "ended")
    )
    spans = Spans.of([m.tid for m in muted], began, ended, Activity.MUTED)
    return spans[spans.duration > 0]


def _with_wait_sites(spool: Spool, waits: Spans, stacks: Stacks, table: SiteTable) -> Spans:
    samples = spool.samples[spool.samples["kind"] == layout.WAITER]
    labels = np.zeros(len(waits), np.int64)
    # A waiter's sample carries the time at which its wait began.
    times = spool.clock.times(samples["ticks"])
    rows = np.searchsorted(waits.start, times)
    found = np.append(waits.start, FOREVER)[rows] - times <= 4 * GRID_NS
    stack_ids, which = np.unique(samples["stack"][found], return_inverse=True)
    numbers = [table.number(Site(stacks.python(stack_id))) for stack_id in stack_ids.tolist()]
    labels[rows[found]] = np.array(numbers, np.int64)[which]
    return replace(waits, label=labels)


def _blame(
    spool: Spool, process: Process, stacks: Stacks, table: SiteTable, calls: Calls | None
) -> Spans:
    contended, _ = contended_parts(process.holds, process.waits)
    contended = contended[np.argsort(contended.thread, kind="stable")]
    samples = spool.samples[spool.samples["kind"] != layout.WAITER]
    samples = samples[np.lexsort((samples["ticks"], samples["tid"]))]
    tids, times = samples["tid"].astype(np.int64), spool.clock.times(samples["ticks"])
    collections = process.activities.labelled(*COLLECTIONS)
    forks = _forks(spool, stacks, table)
    own_work = process.activities.labelled(Activity.OWN_WORK)
    boundaries = Coverage(Spans.join([process.waits, own_work]))

    tables = []
    firsts = np.flatnonzero(run_starts(contended.thread)).tolist()
    for first, last in zip(firsts, [*firsts[1:], len(contended)], strict=False):
        parts, thread = contended[first:last], int(contended.thread[first])
        tid = process.threads[thread].tid
        own = slice(*np.searchsorted(tids, [tid, tid + 1]))
        blame = attribution.sampled_blame(parts, samples[own], times[own], stacks, table)
        if calls:
            blame = calls.refine(blame, tid, table)
        blame = attribution.with_forks(blame, forks[forks.thread == tid], table)
        blame = attribution.with_collections(
            blame, collections[collections.thread == thread], table
        )
        tables.append(blame if blame is parts else attribution.condensed(blame, parts, boundaries))
    return Spans.join(tables).by_start()


def _forks(spool: Spool, stacks: Stacks, table: SiteTable) -> Spans:
    """With thread ids, and each labelled with its site."""
    forks = spool.notes.of(notes.Fork)
    sites = [table.number(Site(stacks.frames(f.stack), (_FORK,), "native", "clone")) for f in forks]
    began, ended = (spool.clock.times([getattr(f, at) for f in forks]) for at in ("began", "ended"))
    return Spans.of([fork.tid for fork in forks], began, ended, sites).by_start()


def _note_last_seen(spool: Spool, process: Process, stacks: Stacks) -> None:
    by_tid = {thread.tid: thread for thread in process.threads}
    last_step = int(process.steps.end[-1]) if len(process.steps) else process.start
    for note in spool.notes.of(notes.Whereabouts):
        if note.tid in by_tid and last_step < spool.clock.time(note.ticks) <= process.end:
            by_tid[note.tid].last_seen = stacks.python(note.stack)
    stop = spool.notes.last(notes.Stop)
    if stop and stop.traceback and stop.tid in by_tid:
        by_tid[stop.tid].last_seen = stacks.frames(stop.traceback)
