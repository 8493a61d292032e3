"""Finds who ended a sleep, from timing alone.

A write to a socket, a pipe or an event loop gives up the GIL, and moments later the reader asks
for it. If that happens time after time, and far more often than by chance, the one woke the other.
"""

from dataclasses import replace

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline import kinds
from gilmon.analysis.timeline.sleeps import Sleeps
from gilmon.analysis.timeline.stalls import Causes, Stalls
from gilmon.analysis.timeline.threads import Threads
from gilmon.intervals import (
    FOREVER,
    EndToEnd,
    distinct,
    expand,
    following,
    group,
    median_by,
    run_starts,
    sum_by,
    time_within,
)
from gilmon.model import Floats, Holds, Ints, Mask, Spans

# Other threads may take and release the GIL while a wake is on its way.
_RELEASERS_TRIED = 3


def find_channels(
    sleeps: Sleeps, holds: Holds, waits: Stalls, causes: Causes, threads: Threads
) -> Stalls:
    """Returns those of the sleeps that have a waker."""
    if not len(sleeps) or not len(holds):
        return Stalls.empty()
    role = threads.role
    row, waker, lag = _last_releases(sleeps, holds)
    before = Spans(role[waker], sleeps.start[row], sleeps.end[row] - lag + 1)
    chance = _chance(before, lag, replace(holds, thread=role[holds.thread]))

    # A thread sleeps in several ways. Those of about one length are taken to be of one way.
    length = np.log2(sleeps.duration / guess.SHORTEST_SLEEP_NS) // guess.ALIKE_SLEEPS_OCTAVES
    _, way = group(role[sleeps.thread], length.astype(np.int64))
    # Of several threads of one role, the last to release stands for the role.
    kept = group(row, role[waker])[0]
    if not len(kept):
        return Stalls.empty()
    row, waker, lag = (column[kept] for column in (row, waker, lag))
    chance = np.minimum(chance[kept], 1)
    first, claim = group(way[row], role[waker])
    evidence, is_likely = _weighed(claim, chance, np.bincount(way)[way[row[first]]])
    # A timer's end is tied more closely to its own start than to anything that others do.
    lengths = sleeps.duration[row]
    evidence[_spread(claim, lengths) < _spread(claim, lag)] = 0
    # A timer's thread that waits for another's core also goes on just when that one sleeps.
    queued_ns = sum_by(role, np.array([thread.run_queue_ns for thread in threads.all]), 0)
    usual = median_by(claim, lengths)
    uneven_ns = sum_by(claim, np.abs(lengths - usual[claim]), 0)
    may_be_queueing = uneven_ns < queued_ns[role[sleeps.thread[row[first]]]]
    evidence[may_be_queueing & (usual <= guess.TIME_SLICE_NS)] = 0
    _, pair = group(role[sleeps.thread[row[first]]], role[waker[first]])
    total = sum_by(pair, evidence.clip(0), 0)[pair]
    is_shown = (total >= guess.ENOUGH_EVIDENCE) & (evidence > 0)

    rows = np.flatnonzero(is_shown[claim] & is_likely)
    found = sleeps[row[rows]]
    releases = Spans(waker[rows], found.start, found.end - lag[rows])
    order = rows[_writers(row[rows], claim[rows], releases, holds, waits, causes)]
    found = sleeps[row[order]]
    columns = {"kind": kinds.CHANNEL, "waker": waker[order], "lag": lag[order]}
    return Stalls.of(found.thread, found.start, found.end, weight=1, count=1, **columns)


def _writers(
    sleep: Ints, claim: Ints, releases: Spans, holds: Holds, waits: Stalls, causes: Causes
) -> Ints:
    """Returns the rows that stand where several claims are about one sleep. Each span of `releases`
    is of the claim's thread, from the start of the sleep to its release.

    The GIL often passes from one thread to the next just before a wake, so both releases are
    regular signs of it. A write returns at once, so the writer is the one that asks for the GIL
    again, unless it was forced out. If that does not decide it, it is the one that had waited.
    """
    if len(distinct(sleep)) == len(sleep):
        return np.arange(len(sleep))
    own = holds[np.isin(holds.thread, releases.thread)]
    active = Spans.join([own, waits])
    back = np.append(active.start, FOREVER)[following(active, own.thread, own.end)]
    brief = own[back - own.end < guess.SHORTEST_SLEEP_NS]
    forced = causes[causes.fills_interval == 1]
    brief = brief[time_within(Spans(brief.thread, brief.end - 1, brief.end), forced) == 0]
    lately = Spans(releases.thread, releases.end - guess.SHORTEST_SLEEP_NS, releases.end + 1)
    wrote = time_within(lately, Spans(brief.thread, brief.end - 1, brief.end)) > 0
    counts = np.bincount(claim)
    writes = 2 * sum_by(claim, wrote, 0) > counts
    waited = sum_by(claim, time_within(releases, waits, waits.weight), 0) / np.maximum(counts, 1)
    order = np.lexsort((-releases.end, -waited[claim], ~writes[claim], sleep))
    winners = order[run_starts(sleep[order])]
    # A claim that mostly loses was only an echo of another.
    holds_up = 2 * np.bincount(claim[winners], minlength=len(counts)) > counts
    return winners[holds_up[claim[winners]]]


def _weighed(claim: Ints, chance: Floats, sleeps: Ints) -> tuple[Floats, Mask]:
    """Each claim is that one waker ends some share of so many `sleeps`. Returns how much likelier
    than chance each is, as a logarithm, and for each wake whether it is one of that share."""
    # By chance the figures are spread evenly, and with a channel they crowd near 0.
    odds = guess.CHANNEL_SHAPE * chance ** (guess.CHANNEL_SHAPE - 1)
    misses = sleeps - np.bincount(claim)
    shares = np.array(guess.CHANNEL_SHARES)
    evidence = np.stack(
        [sum_by(claim, np.log(1 - s + s * odds), 0) + misses * np.log(1 - s) for s in shares]
    )
    share = shares[evidence.argmax(axis=0)][claim]
    return evidence.max(axis=0), (chance <= guess.RARE_CHANCE) | (share * odds >= 2 * (1 - share))


def _last_releases(sleeps: Sleeps, holds: Holds) -> tuple[Ints, Ints, Ints]:
    """Returns rows of a sleep, a thread that released the GIL just before its end, and how long
    before. The latest of each sleep come first."""
    order = np.argsort(holds.end, kind="stable")
    thread, time = holds.thread[order], holds.end[order]
    turns = np.flatnonzero(run_starts(thread))
    last = np.searchsorted(time, sleeps.end - guess.QUICKEST_WAKE_NS) - 1
    turn = np.searchsorted(turns, last, "right")
    row, back = expand(np.zeros(len(sleeps), np.int64), np.minimum(turn, _RELEASERS_TRIED))
    release = np.minimum(np.append(turns, len(time))[turn[row] - back] - 1, last[row])
    lag = sleeps.end[row] - time[release]
    is_prompt = (lag <= guess.SLOWEST_WAKE_NS) & (time[release] > sleeps.start[row])
    return row[is_prompt], thread[release[is_prompt]], lag[is_prompt]


def _chance(before: Spans, lag: Ints, holds: Holds) -> Floats:
    """Returns how likely a sleep that ends at a random moment is to end so soon after a release.
    Each span lasts from the start of the sleep to that release. Here a whole role is one thread."""
    layout = EndToEnd(holds, int(holds.thread.max()) + 1)
    releases = layout.moved(holds)
    order = np.argsort(releases.end, kind="stable")
    time = releases.end[order]
    before_moved = layout.moved(before)
    first = np.searchsorted(time, before_moved.start)
    last = np.searchsorted(time, before_moved.end, "right") - 1

    def in_the_sleep(amounts: Ints) -> Ints:
        totals = np.append(0, np.cumsum(amounts))
        return totals[last] - totals[np.minimum(first, last)]  # type: ignore[no-any-return]

    # The moments after releases that follow closely on one another overlap, and count once.
    count = holds.count[order]
    window = guess.SHORTEST_SLEEP_NS
    near = np.minimum(np.diff(time, append=time[-1]), window * count)
    apart, joined = in_the_sleep(count) * lag, in_the_sleep(near) * np.maximum(lag / window, 1)
    covered = np.minimum(apart, joined) + np.maximum(lag, guess.LEAST_JITTER_NS)
    return covered / (before.duration + lag)  # type: ignore[no-any-return]


def _spread(groups: Ints, times: Ints) -> Floats:
    return median_by(groups, np.abs(times - median_by(groups, times)[groups]))
