"""Cuts a rank down to a stretch of its time."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from gilmon.intervals import rounded
from gilmon.model import (
    Blame,
    Blocks,
    Floats,
    FoldedBlame,
    FoldedBlocks,
    FoldedWaits,
    Holds,
    Process,
    Rank,
    S,
    Steps,
    Thread,
    tables_of,
)


def clipped(rank: Rank, start: int, end: int) -> Rank:
    """A worker that did not live then is left out."""
    main, *workers = rank.processes
    workers = [worker for worker in workers if worker.start < end and start < worker.end]
    return replace(rank, processes=[_process(p, start, end) for p in (main, *workers)])


def _process(process: Process, start: int, end: int) -> Process:
    start, end = max(start, process.start), min(end, process.end)
    if (start, end) == (process.start, process.end):
        return process
    threads = [_thread(thread, process, start, end) for thread in process.threads]
    cut = replace(process, start=start, end=end, threads=threads)
    vars(cut).update({name: within(t, start, end) for name, t in tables_of(process).items()})
    return cut


def within(spans: S, start: int, end: int) -> S:
    """A row's figures shrink with it. Folded waits and blocks go whole with their beginning."""
    if type(spans) in (FoldedWaits, FoldedBlame, FoldedBlocks):
        return spans[(spans.start >= start) & (spans.start < end)]
    spans = spans[(spans.end > start) & (spans.start < end)]
    cut = replace(spans, start=np.maximum(spans.start, start), end=np.minimum(spans.end, end))
    kept: Floats = np.where(spans.duration > 0, cut.duration / np.maximum(spans.duration, 1), 1)
    columns = vars(cut)
    if isinstance(spans, Holds | Blame):
        columns["held"] = rounded(spans.held * kept)
    if isinstance(spans, Holds):
        columns["count"] = np.maximum(rounded(spans.count * kept), 1)
    if isinstance(spans, Steps):
        columns.update(cpu=rounded(spans.cpu * kept), run_queue=rounded(spans.run_queue * kept))
    if isinstance(spans, Blocks):
        columns["lag"] = np.clip(cut.end - (spans.end - spans.lag), 0, cut.duration)
    return cut


def _thread(thread: Thread, process: Process, start: int, end: int) -> Thread:
    born, died = (min(max(time, start), end) for time in (thread.start, thread.end))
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
