"""Runs the recording again with no waits for the GIL, to see how much sooner the victims finish.

A wait can lie on the path and yet cost nothing: had it been shorter, the victim would only have
waited longer for a slower thread. Threads are numbered as in `Wakes`.
"""

from typing import NamedTuple

import numpy as np

from gilmon.analysis.rank.places import awaits_data
from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.rank.workloads import Workloads
from gilmon.intervals import group, sum_by
from gilmon.model import NOBODY, Blocks, Floats, Ints, Spans

_REGULAR_WAKES_PER_STEP = 0.5


class Replay(NamedTuple):
    # For each thread, the most that it could gain in its window.
    gain_ns: Floats
    # For each thread, how much of the victims' idle time remains because that thread is busy.
    paced_ns: Floats


def find_links(wakes: Wakes, steps: int) -> Blocks:
    """The blocks that a quicker run would have too, since they wait for the waker's results. A
    lock, or an event that pauses the loop now and then, would be met at other moments."""
    blocks = wakes.blocks[wakes.await_signals(wakes.blocks) & (wakes.blocks.waker != NOBODY)]
    _, same = group(wakes.role[blocks.thread], wakes.role[blocks.waker])
    is_regular = np.bincount(same)[same] >= (_REGULAR_WAKES_PER_STEP * steps or np.inf)
    is_data = np.array([awaits_data(site.stack[:6]) for site in wakes.sites], bool)[blocks.site]
    links = blocks[(is_regular | is_data) & ~wakes.is_sharer[blocks.waker]]
    return links[np.argsort(links.end - links.lag, kind="stable")]


def replay(wakes: Wakes, workloads: Workloads, links: Blocks, windows: Spans) -> Replay:
    """The `windows` have a row for each thread."""
    setbacks, pacers = _setbacks(wakes, workloads, links)
    setbacks *= (windows.start[links.thread] < links.end) & (links.end <= windows.end[links.thread])
    idle = workloads.idle_until(windows.thread, windows.end)
    idle -= workloads.idle_until(windows.thread, windows.start)
    gain = idle - sum_by(links.thread, setbacks, len(windows))
    return Replay(np.maximum(gain, 0), sum_by(pacers, setbacks, len(windows)))


def _setbacks(wakes: Wakes, workloads: Workloads, links: Blocks) -> tuple[Floats, Ints]:
    """A thread's *lead* is how far it is ahead of the recording. It grows by all the time in which
    the thread was idle, but at each link it falls back to the waker's.

    Returns by how much it does so at each link, and the thread at the far end of the chain.
    """
    post = links.end - links.lag
    moments = (links.thread, post), (links.waker, post), (links.waker, links.start)
    idle = [workloads.idle_until(*moment) for moment in moments]
    columns = links.thread, links.waker, post - links.start, *idle
    is_victim = wakes.victims.tolist()
    # For each thread that has had a link, its lead less its idle time.
    offset = dict.fromkeys(np.flatnonzero(wakes.victims).tolist(), 0.0)
    pacer_of: dict[int, int] = {}
    setbacks, pacers, victims_lead = [], [], 0.0
    for thread, waker, blocked, own_idle, wakers_idle, wakers_idle_before in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        lead = offset[thread] + own_idle if thread in offset else None
        if waker not in offset:
            # It may have been started for this, so it begins level with whoever needs it.
            offset[waker] = (victims_lead if lead is None else lead - blocked) - wakers_idle_before
        wakers_lead = offset[waker] + wakers_idle
        setbacks.append(0 if lead is None else max(lead - wakers_lead, 0))
        if lead is None or wakers_lead < lead:
            lead, offset[thread] = wakers_lead, wakers_lead - own_idle
            pacer_of[thread] = thread if is_victim[waker] else pacer_of.get(waker, waker)
        pacers.append(pacer_of.get(thread, waker))
        if is_victim[thread]:
            victims_lead = lead
    return np.array(setbacks, np.float64), np.array(pacers, np.int64)
