"""Recordings on a fake clock. Times are milliseconds from the start."""

from dataclasses import replace

import numpy as np

from gilmon.intervals import contended_parts
from gilmon.merging import write_recording
from gilmon.model import Frame, NativeFrame, Process, ProcessFacts, Rank, Site, Spans, Thread
from gilmon.traces.contents import Contents

START = 1_800_000_000 * 10**9


def site(line, source="work()", cause="native", file="/project/train.py", function="work"):
    native = (NativeFrame("crunch", "libcrunch.so"),) if cause == "native" else ()
    return Site((Frame(file, line, function, source),), native, cause)


def process(threads, duration, holds, waits, *, steps=(), activities=(), start=START, **facts):
    """`threads` maps names to ids. Holds are (name, from, to, site or None); waits (name, from, to).

    Steps are the times at which the first thread ends one.
    """
    names, sites = list(threads), [Site()]

    def ns(milliseconds):
        return start + (np.array(milliseconds, float) * 1e6).astype(np.int64) // 8 * 8

    def spans(rows, label=0):
        rows = list(rows)
        indexes = [names.index(row[0]) for row in rows]
        table = Spans.of(indexes, ns([row[1] for row in rows]), ns([row[2] for row in rows]), label)
        return replace(table, value=table.duration).by_start()

    for *_, place in holds:
        if place is not None and place not in sites:
            sites.append(place)
    labelled = spans(holds, [sites.index(row[3]) if row[3] else 0 for row in holds])
    all_waits = spans(waits)
    all_waits = replace(all_waits, end=all_waits.end - 8, value=all_waits.label)
    blame, rows = contended_parts(labelled, all_waits)
    step_spans = spans(
        zip(names[:1] * len(steps), [0, *steps], steps, strict=False), np.arange(len(steps))
    )
    end = int(ns(duration))
    facts = {
        "pid": threads[names[0]],
        "explicit_steps": True,
        "recording": f"made up {start}",
    } | facts
    return Process(
        ProcessFacts(**facts),
        start,
        end,
        [Thread(tid, name, start, end) for name, tid in threads.items()],
        sites,
        replace(labelled, label=np.ones(len(labelled), np.int64)),
        all_waits,
        replace(blame, label=labelled.label[rows]),
        spans(activities, [row[3] for row in activities]),
        replace(step_spans, end=step_spans.end - 8, value=np.zeros(len(steps), np.int64)),
    )


def write(path, recorded):
    rank = Rank(recorded.facts.rank, recorded.facts.world_size, [recorded])
    write_recording(Contents([rank], []), path)
    return path


def stalled_loop(steps=10, stall=30, place=None, holder="logger", **facts):
    """Steps of 10 ms of work, each of which first waits `stall` ms for the holder."""
    period, place = stall + 10, place or site(7)
    begins = [step * period for step in range(steps)]
    holds = [(holder, t, t + stall, place) for t in begins]
    holds += [("MainThread", t + stall, t + period - 1, None) for t in begins]
    waits = [("MainThread", t, t + stall) for t in begins]
    ends = [t + period for t in begins]
    threads = {"MainThread": 100, holder: 101}
    return process(threads, steps * period, holds, waits, steps=ends, **facts)
