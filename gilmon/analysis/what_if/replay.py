"""Runs the recording again with no waits, to see how much sooner the victims finish.

A wait can lie on the path and yet cost nothing: had it been shorter, the victim would only have
waited longer for a slower thread.
"""

from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import common_name
from gilmon.analysis.summary import Slack
from gilmon.analysis.timeline import IndirectWaits, Needs, Stalls, Timeline, Weighted, kinds
from gilmon.analysis.timeline.paths import Route
from gilmon.intervals import containing, group, max_by, run_starts, sum_by, time_within
from gilmon.model import Floats, Ints, Mask, Spans


@dataclass(frozen=True)
class _Replayed(Spans):
    """The blocks that wait for another thread's result, each up to its wake."""

    # This is how far the thread is ahead of the recording after it.
    lead: Floats
    # It lost this much of its lead there, to this thread at the far end of the chain.
    setback: Floats
    pacer: Ints


class _Balance(NamedTuple):
    """For each victim, its two kinds of wait against what it gains in the replay."""

    own: Floats
    indirect: Floats
    gain: Floats
    # The gain beyond those two is this share of the waits from before the victim was blocked.
    earlier_share: Floats
    is_pacer: Mask

    def absorbed(self) -> Floats:
        """Returns how much of each kind a slower thread would absorb. Own waits gain first."""
        gained = np.clip(self.gain - self.own, 0, self.indirect)
        gained *= list(map(guess.credit, (gained / np.maximum(self.indirect, 1)).tolist()))
        return np.stack((np.maximum(self.own - self.gain, 0), self.indirect - gained))


def without_slack(
    timeline: Timeline,
    steps: Spans,
    routes: list[Route],
    waits: IndirectWaits,
    earlier: IndirectWaits,
) -> tuple[IndirectWaits, Slack]:
    """Scales the indirect waits to the most that the victims could gain from them. The `earlier`
    ones count only as far as the replay gains more than all the others explain."""
    threads = timeline.threads
    is_suspected = np.array([route.is_suspected for route in routes], bool)
    suspected = waits[is_suspected[waits.route]]
    held_up = timeline.holdups[threads.victims[timeline.holdups.thread]]
    own = timeline.device.exposed(held_up)
    # Whatever the victim was blocked for instead may also make up for its own waits.
    doubt = guess.suspicion(suspected.ns.sum() / max(steps.duration.sum(), 1))
    suspected_ns = float(suspected.ns.sum() + doubt * own.ns.sum())
    links, sureness, possibility = _links(timeline, steps)
    if not len(links):
        return waits, Slack("", 0, 0, "", False, 0, suspected_ns)
    # The replay has no edge for a suspicion, so it cannot judge those waits.
    waits, earlier = (some[~is_suspected[some.route]] for some in (waits, earlier))
    run = _replay(timeline, links)
    hopeful = cautious = _balance(timeline, run, steps, own, waits, earlier)
    absorbed = cautious.absorbed()
    possible = 1.0
    if (is_doubtful := sureness < 1).any():
        hopeful = _balance(
            timeline, _replay(timeline, links[~is_doubtful]), steps, own, waits, earlier
        )
        setback = run.setback * is_doubtful
        setback /= max(setback.sum(), 1)
        sure = sureness @ setback
        possible = float(possibility @ setback)
        absorbed = sure * absorbed + (1 - sure) * hopeful.absorbed()
    of_own, excess = absorbed
    counted = cautious.own + cautious.indirect - np.minimum(excess, cautious.indirect)
    perhaps = possible * np.maximum(counted - cautious.gain - of_own, 0)
    is_pacer = hopeful.is_pacer if hopeful.is_pacer.any() else cautious.is_pacer

    # The slowest thread's own waits are the last to be taken off.
    is_pacers = is_pacer[np.array([route.thread for route in routes], np.int64)[waits.route]]
    kept = np.ones(len(waits))
    for turn in (~is_pacers, is_pacers):
        total = sum_by(waits.thread, waits.ns * turn, len(threads))
        taken = np.minimum(excess, total)
        kept -= turn * (taken / np.maximum(total, 1))[waits.thread]
        excess = excess - taken

    def with_hidden(absorbed_ns: float) -> float:
        """The what-if takes the larger of two limits, and these two apply to different waits."""
        return float(absorbed_ns + (held_up.ns.sum() - own.ns.sum()) * (absorbed_ns > 0))

    def name(some: Mask) -> str:
        return common_name(list(map(threads.name, np.flatnonzero(some).tolist())) or [""])

    earlier = replace(earlier, weight=earlier.weight * cautious.earlier_share[earlier.thread])
    counted_waits = [
        replace(waits, weight=waits.weight * kept),
        earlier[earlier.weight > 0],
        suspected,
    ]
    return IndirectWaits.join(counted_waits), Slack(
        thread=name(is_pacer),
        uncounted_ns=float(waits.ns @ (1 - kept)),
        absorbed_ns=with_hidden(of_own.sum()),
        possible_thread=name(cautious.is_pacer),
        possible_thread_listens=bool(cautious.is_pacer[timeline.listeners].any()),
        perhaps_absorbed_ns=with_hidden((of_own + perhaps).sum()),
        suspected_ns=suspected_ns,
    )


def _links(timeline: Timeline, steps: Spans) -> tuple[Stalls, Floats, Floats]:
    """Returns the blocks that a quicker run may have too, and how sure and how possible that is."""
    links = timeline.timed_wakes()
    # Without steps there is no estimate, and nothing shows what is regular.
    links = links[~links.are(Needs.TURN) & (timeline.is_data_site[links.site] | bool(len(steps)))]
    _, pair = group(timeline.threads.role[links.thread], timeline.threads.role[links.waker])
    first, _ = group(pair, containing(steps, links.end))
    shares = (np.bincount(pair[first]) / max(len(steps), 1)).tolist()
    regular = np.array(list(map(guess.dependence, shares)))[pair]
    regular = np.maximum(regular, timeline.is_data_site[links.site])
    blocked = (sum_by(pair, links.ns, 0) / max(steps.duration.sum(), 1)).tolist()
    possible = np.maximum(regular, np.array(list(map(guess.possibility, blocked)))[pair])
    # A thread that reads a socket may be idle there until the trainer asks for something.
    is_known = links.are(Needs.RESULT) & ~np.isin(links.waker, timeline.listeners)

    # A supplier that keeps to ticks waits for its own clock.
    ticks = timeline.blocks[timeline.blocks.kind == kinds.TICK]
    ticks = ticks[~timeline.threads.victims[ticks.thread] & bool(len(links))]
    links = Stalls.join([links, replace(ticks, waker=ticks.thread)])
    order = np.argsort(links.end - links.lag, kind="stable")
    sure, possible = (
        np.append(c, np.ones(len(ticks)))[order] for c in (regular * is_known, possible)
    )
    return links[order], sure, possible


def _replay(timeline: Timeline, links: Stalls) -> _Replayed:
    """A thread's lead grows by all the time in which it was idle, but at each link it falls back to
    the waker's."""
    post = links.end - links.lag
    moments = (links.thread, post), (links.waker, post), (links.waker, links.start)
    idle = [timeline.idle_ns(thread, 0, time) for thread, time in moments]
    # Each thread's clock is a waker too, and gains only what the thread's overruns have cost it.
    count = len(timeline.threads)
    is_tick = links.kind == kinds.TICK
    cycles = timeline.ticks.cycles
    gain = timeline.ticks.gain(time_within(cycles, timeline.holdups, timeline.holdups.weight))
    clock = time_within(Spans.of(links.thread, 0, post), cycles, gain / cycles.duration)
    idle[1:] = (np.where(is_tick, clock, ns) for ns in idle[1:])
    columns = links.thread, links.waker + count * is_tick, post - links.start, *idle
    is_victim = timeline.threads.victims.tolist() + [False] * count
    # For each thread that has had a link, this is its lead less its idle time.
    offset = dict.fromkeys(np.flatnonzero(is_victim).tolist(), 0.0)
    pacer_of: dict[int, int] = {}
    rows = array("d")
    victims_lead = 0.0
    for thread, waker, blocked, own_idle, wakers_idle, wakers_idle_before in zip(
        *(column.data for column in columns), strict=True
    ):
        lead = offset[thread] + own_idle if thread in offset else None
        if waker not in offset:
            # It may have been started for this, so it begins level with whoever needs it.
            offset[waker] = (victims_lead if lead is None else lead - blocked) - wakers_idle_before
        wakers_lead = offset[waker] + wakers_idle
        setback = 0 if lead is None else max(lead - wakers_lead, 0)
        if lead is None or wakers_lead < lead:
            lead = wakers_lead
            offset[thread] = lead - own_idle
            pacer_of[thread] = thread if is_victim[waker] else pacer_of.get(waker, waker)
        rows.extend((lead, setback, pacer_of.get(thread, waker) % count))
        if is_victim[thread]:
            victims_lead = lead
    return _Replayed.of(links.thread, links.start, post, *np.reshape(rows, (-1, 3)).T)


def _balance(
    timeline: Timeline,
    run: _Replayed,
    steps: Spans,
    own: Weighted,
    indirect: Weighted,
    earlier: Weighted,
) -> _Balance:
    """It is measured between two links of each victim's, and scaled up to all the steps. The first
    step and the last are left out: a pipeline fills and drains in them, which gains only once."""
    role = timeline.threads.role
    count = len(timeline.threads)
    is_steady = timeline.threads.victims[run.thread]
    if len(steps):
        is_steady &= (run.start >= steps.end[0]) & (run.end <= steps.start[-1])
    run = run[is_steady]
    first, last = (run[rows] for rows in _troughs(run))
    since, until = (max_by(end.thread, end.end, count) for end in (first, last))
    gain = np.maximum(sum_by(first.thread, last.lead - first.lead, count), 0)

    both = Weighted.join([own, indirect])
    inside = np.minimum(both.end, until[both.thread]) - np.maximum(both.start, since[both.thread])
    is_own = np.arange(len(both)) < len(own)
    own_ns, indirect_ns = (
        sum_by(both.thread, inside.clip(0) * both.weight * some, count)
        for some in (is_own, ~is_own)
    )
    longest = max_by(both.thread, both.duration * (inside > 0), count)[both.thread]
    is_alike = (both.start < steps.end[:1].sum()) | (both.duration <= guess.ALIKE_FACTOR * longest)
    alike_ns = sum_by(both.thread, both.ns * is_alike, count)
    scale = np.clip(alike_ns / np.maximum(own_ns + indirect_ns, 1), 1, guess.ALIKE_FACTOR)
    steady = Spans.of(np.arange(count), since, np.maximum(since, until))
    earlier_ns = time_within(steady, earlier, earlier.weight)
    share = np.clip((gain - own_ns - indirect_ns) / np.maximum(earlier_ns, 1), 0, earlier_ns > 0)
    share *= list(map(guess.credit, share.tolist()))
    paced = sum_by(run.pacer, run.setback, count)
    is_pacer = (role == sum_by(role, paced, 1).argmax()) & (paced > 0)
    return _Balance(own_ns * scale, indirect_ns * scale, gain * scale, share, is_pacer)


def _troughs(run: _Replayed) -> tuple[Ints, Ints]:
    """Finds for each thread the rows of its least lead near its first link and near its last. A
    lead rises and falls as the thread turns from one worker to the next."""
    order = np.argsort(run.thread, kind="stable")
    thread = run.thread[order]
    before = np.arange(len(order)) - np.searchsorted(thread, thread)
    links = np.bincount(thread)[thread]
    near = np.clip(links // guess.PIPELINE_PARTS, 1, guess.MOST_FILLING_WAKES)

    def least(rows: Ints) -> Ints:
        rows = rows[np.lexsort((run.lead[rows], run.thread[rows]))]
        return rows[run_starts(run.thread[rows])]

    # A pipeline of several workers is still filling in the first few.
    is_early = before // near == (links >= guess.PIPELINE_PARTS)
    return least(order[is_early]), least(order[before >= links - near])
