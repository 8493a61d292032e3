"""Threads that the victims themselves keep waiting. If a victim polls for what such a thread
makes, no lock tells of it."""

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import StarvedThread
from gilmon.analysis.timeline import Timeline, blame, explained, kinds
from gilmon.analysis.views.grouping import top_cause
from gilmon.intervals import sum_by
from gilmon.model import Spans


def most_starved(timeline: Timeline, steps: Spans) -> StarvedThread | None:
    threads = timeline.threads
    wakes = timeline.wakes
    role = threads.role
    count = len(threads)
    is_other = (threads.process_of == 0) & ~threads.victims & ~threads.hidden
    waits = timeline.waits[is_other[timeline.waits.thread] & (timeline.waits.kind == kinds.GIL)]
    if not len(waits):
        return None
    by_victims = timeline.causes[threads.victims[timeline.causes.thread]]
    kept_ns = sum_by(role[waits.thread], explained(waits, by_victims), count)
    # One that is blocked on a victim is ahead of it. Where a victim is blocked on it, its waits are
    # on the path and count as indirect.
    tied_ns = sum_by(role[wakes.thread], wakes.ns * threads.victims[wakes.waker], count)
    tied_ns += sum_by(role[wakes.waker], wakes.ns * threads.victims[wakes.thread], count)
    life_ns = sum_by(role, threads.working_lives.duration, count)
    main = threads.processes[0]
    training_ns = steps.duration[1:].sum() if len(steps) > 1 else main.end - main.start
    share = kept_ns / np.maximum(life_ns, 1) * (tied_ns < guess.TIED_SHARE * life_ns)
    share *= kept_ns >= guess.STARVED_STEPS_SHARE * training_ns
    if share.max() < guess.STARVED_SHARE:
        return None

    is_member = role == share.argmax()
    caused = blame(waits[is_member[waits.thread]].as_one(), by_victims)
    top = top_cause(timeline, by_victims, caused)
    site = top.site if top and guess.is_most(top.cost_ns, caused.sum()) else None
    return StarvedThread(threads.common_name(np.flatnonzero(is_member)), float(share.max()), site)
