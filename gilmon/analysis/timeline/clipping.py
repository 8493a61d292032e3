"""Cuts a rank down to a stretch of its time."""

from dataclasses import replace
from itertools import compress

import numpy as np
from msgspec import structs

from gilmon.activities import Activity, Blocked
from gilmon.analysis import heuristics as guess
from gilmon.intervals import FOREVER, rounded
from gilmon.model import (
    Blocks,
    Floats,
    FoldedBlocks,
    Process,
    Rank,
    S,
    Thread,
    surely_seen,
    tables_of,
)

# These columns of the tables shrink with their rows, each kind in its own way.
_TIMES = {"held", "cpu", "run_queue", "waited", "caused", "blocked"}
_COUNTS = {"count", "of_one_interval", "holds", "waits", "waits_of_one_interval"}
_LONGEST = {"longest", "longest_kept"}


def clipped(rank: Rank, start: int, end: int) -> Rank:
    """A worker that did not live then is left out."""
    if (start, end) == (0, FOREVER):
        return rank
    main, *workers = rank.processes
    workers = [worker for worker in workers if worker.start < end and start < worker.end]
    processes = [_process(process, start, end) for process in (main, *workers)]
    # A launch stays, since its kernel may run later.
    torch = replace(rank.torch)
    for name in ("ops", "regions", "kernels"):
        vars(torch)[name] = within(vars(torch)[name], start, end)
    return replace(rank, processes=processes, torch=torch)


def _process(process: Process, start: int, end: int) -> Process:
    start = min(max(start, process.start), process.end)
    end = max(min(end, process.end), start)
    if (start, end) == (process.start, process.end):
        return process
    threads = [_thread(thread, process, start, end) for thread in process.threads]
    imports_ns = min(max(process.start + process.facts.imports_ns, start), end) - start
    facts = structs.replace(process.facts, imports_ns=imports_ns)
    cut = replace(process, facts=facts, start=start, end=end, threads=threads)
    vars(cut).update({name: within(t, start, end) for name, t in tables_of(process).items()})
    for index, thread in enumerate(threads):
        if thread.work:
            share = _awaited_ns(cut, index) / max(_awaited_ns(process, index), 1)
            threads[index] = structs.replace(thread, work=surely_seen(thread.work, share))
    return cut


def _awaited_ns(process: Process, waker: int) -> int:
    blocks, folded = process.blocks, process.folded_blocks
    return int(
        blocks.duration[blocks.waker == waker].sum() + folded.blocked[folded.waker == waker].sum()
    )


def with_facts_of(rank: Rank, whole: Rank) -> Rank:
    """Leaves out of a clipped rank what befell the `whole` at other times."""
    originals = {(process.facts.pid, process.facts.name): process for process in whole.processes}
    processes = []
    for process in rank.processes:
        original = originals[process.facts.pid, process.facts.name]
        facts = process.facts
        since, until = process.start - original.start, process.end - original.start
        if len(facts.hang_times) == len(facts.hangs):
            hangs = list(compress(facts.hangs, (since <= at <= until for at in facts.hang_times)))
            facts = structs.replace(facts, hangs=hangs, hang_times=[])
        if not len(process.activities.of_kind(Activity.MUTED)):
            notices = [notice for notice in facts.notices if notice[0] != "profiler_budget"]
            facts = structs.replace(facts, notices=notices)
        if facts.gil_import and facts.gil_import.after_ns > until:
            facts = structs.replace(facts, gil_import=None)
        share = (until - since) / max(original.end - original.start, 1)
        facts = structs.replace(facts, missed_ns=round(facts.missed_ns * share))
        if process.end < original.end:
            facts = structs.replace(
                facts, complete=True, terminated=False, error="", standstill=None
            )
        processes.append(replace(process, facts=facts))
    return replace(rank, processes=processes)


def within(spans: S, start: int, end: int) -> S:
    spans = spans[(spans.end > start) & (spans.start < end)]
    if isinstance(spans, FoldedBlocks):
        is_vague = guess.FEWEST_LOOKS * spans.duration > end - start
        spans = spans[(spans.kind != Blocked.ASLEEP) | ~is_vague]
    cut = replace(spans, start=np.maximum(spans.start, start), end=np.minimum(spans.end, end))
    kept: Floats = np.where(spans.duration > 0, cut.duration / np.maximum(spans.duration, 1), 1)
    columns = vars(cut)
    for name in columns.keys() & _TIMES:
        columns[name] = rounded(columns[name] * kept)
    for name in columns.keys() & _COUNTS:
        columns[name] = np.ceil(columns[name] * kept).astype(np.int64)
    for name in columns.keys() & _LONGEST:
        columns[name] = np.minimum(columns[name], cut.duration)
    if isinstance(spans, Blocks):
        columns["lag"] = np.clip(cut.end - (spans.end - spans.lag), 0, cut.duration)
    return cut


def _thread(thread: Thread, process: Process, start: int, end: int) -> Thread:
    born, died = (min(max(time, start), end) for time in (thread.start, thread.end))
    if loop := thread.loop:
        loop = structs.replace(loop, start=max(loop.start, start), end=min(loop.end, end))
        thread = structs.replace(thread, loop=loop if loop.start < loop.end else None)
    if end < process.end:
        thread = structs.replace(thread, last_seen=())
    if (born, died) == (thread.start, thread.end):
        return structs.replace(thread, usage=())
    first, last = thread.start - process.start, thread.end - process.start
    readings = [(first, 0, 0), *(row for row in thread.usage if first < row[0] < last)]
    times, *totals = np.array([*readings, (last, thread.cpu_ns, thread.run_queue_ns)], float).T
    cpu, queued = (
        max(round(np.diff(np.interp((born - process.start, died - process.start), times, t))[0]), 0)
        for t in totals
    )
    return structs.replace(thread, start=born, end=died, cpu_ns=cpu, run_queue_ns=queued, usage=())
