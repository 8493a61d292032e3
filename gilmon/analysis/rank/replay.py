"""Runs the recording again with no waits for the GIL, to see how much sooner the victims finish.

A wait can lie on the path and yet cost nothing: had it been shorter, the victim would only have
waited longer for a slower thread. Threads are numbered as in `Wakes`.
"""

from dataclasses import dataclass, replace

import numpy as np

from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.rank.workloads import Workloads
from gilmon.intervals import group, integers
from gilmon.model import NOBODY, Blocks, Floats, Ints, Spans

_REGULAR_WAKES_PER_STEP = 0.5


@dataclass(frozen=True)
class Replay(Spans):
    """The links, each up to its wake."""

    # How far the thread is ahead of the recording after it.
    lead: Floats
    # How much of its lead it lost there, and the thread at the far end of that chain.
    setback: Floats
    pacer: Ints


def find_links(wakes: Wakes, workloads: Workloads, steps: int) -> Blocks:
    """The blocks that a quicker run would have too, since they wait for the waker's results. A
    lock, or an event that pauses the loop now and then, would be met at other moments."""
    blocks = wakes.blocks[wakes.await_signals(wakes.blocks) & (wakes.blocks.waker != NOBODY)]
    blocks = replace(blocks, waker=wakes.as_feeder[blocks.waker])
    _, same = group(wakes.role[blocks.thread], wakes.role[blocks.waker])
    is_regular = np.bincount(same)[same] >= (_REGULAR_WAKES_PER_STEP * steps or np.inf)
    links = blocks[is_regular | workloads.is_data_site[blocks.site]]
    return links[np.argsort(links.end - links.lag, kind="stable")]


def replay(wakes: Wakes, workloads: Workloads, links: Blocks) -> Replay:
    """A thread's lead grows by all the time in which it was idle, but at each link it falls back to
    the waker's."""
    post = links.end - links.lag
    moments = (links.thread, post), (links.waker, post), (links.waker, links.start)
    idle = [workloads.idle_until(*moment) for moment in moments]
    columns = links.thread, links.waker, post - links.start, *idle
    is_victim = wakes.victims.tolist()
    # For each thread that has had a link, its lead less its idle time.
    offset = dict.fromkeys(np.flatnonzero(wakes.victims).tolist(), 0.0)
    pacer_of: dict[int, int] = {}
    leads, setbacks, pacers, victims_lead = [], [], [], 0.0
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
        leads.append(lead)
        pacers.append(pacer_of.get(thread, waker))
        if is_victim[thread]:
            victims_lead = lead
    lead_ns, setback_ns = np.array((leads, setbacks), np.float64)
    return Replay(links.thread, links.start, post, lead_ns, setback_ns, integers(pacers))
