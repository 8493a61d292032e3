"""Recordings on a fake clock. Times are milliseconds from the start."""

from dataclasses import replace

import numpy as np

from gilmon.intervals import contended_parts
from gilmon.merging import write_recording
from gilmon.model import (
    NOBODY,
    Activities,
    Blocks,
    Holds,
    Process,
    ProcessFacts,
    Rank,
    Steps,
    Thread,
    Waits,
)
from gilmon.sites import Frame, NativeFrame, Site
from gilmon.traces.contents import Contents

START = 1_800_000_000 * 10**9


def site(line, source="work()", cause="native", file="/project/train.py", function="work"):
    native = (NativeFrame("crunch", "libcrunch.so"),) if cause == "native" else ()
    return Site((Frame(file, line, function, source),), native, cause)


def process(
    threads, duration, holds, waits, *, steps=(), activities=(), blocks=(), start=START, **facts
):
    """`threads` maps names to ids. Holds are (name, from, to, site or None), and waits are
    (name, from, to). Blocks are (name, from, to, site, the waker's name or None).

    Steps are the times at which the first thread ends one.
    """
    names, sites = list(threads), [Site()]

    def ns(milliseconds):
        return start + (np.array(milliseconds, float) * 1e6).astype(np.int64) // 8 * 8

    def table(kind, rows, /, **columns):
        rows = list(rows)
        indexes = [names.index(row[0]) for row in rows]
        return kind.of(
            indexes, ns([row[1] for row in rows]), ns([row[2] for row in rows]), **columns
        )

    for _, _, _, place, *_ in (*holds, *blocks):
        if place is not None and place not in sites:
            sites.append(place)
    all_holds = table(Holds, holds, count=1)
    all_holds = replace(all_holds, held=all_holds.duration)
    all_waits = table(Waits, waits).by_start()
    all_waits = replace(all_waits, end=all_waits.end - 8)
    blame, rows = contended_parts(all_holds, all_waits)
    site_of_hold = np.array([sites.index(row[3]) if row[3] else 0 for row in holds], np.int64)
    step_rows = zip(names[:1] * len(steps), [0, *steps], steps, strict=False)
    all_steps = table(Steps, step_rows, number=np.arange(len(steps)))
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
        all_holds.by_start(),
        all_waits,
        replace(blame, site=site_of_hold[rows]).by_start(),
        activities=table(Activities, activities, kind=[row[3] for row in activities]).by_start(),
        steps=replace(all_steps, end=all_steps.end - 8),
        blocks=table(
            Blocks,
            blocks,
            site=[sites.index(row[3]) for row in blocks],
            waker=[names.index(row[4]) if row[4] else NOBODY for row in blocks],
        ).by_start(),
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
