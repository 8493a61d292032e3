"""Finds whom the trainer may have been waiting for, where no chain can be shown.

A trainer that polls, or that reads from a channel whose timing proves nothing, may need any thread.
If one of them waited for the GIL for much of that time, the recording cannot clear the GIL. Those
waits then count for the most that the GIL cost, and not for the least.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline import kinds
from gilmon.analysis.timeline.stalls import Causes, Stalls
from gilmon.analysis.timeline.threads import Threads
from gilmon.intervals import Coverage, containing, run_starts, sum_by
from gilmon.model import NOBODY, Floats, Ints, Spans
from gilmon.sites import Site

_SUSPECTS_TRIED = 8


def uneven_sleeps(
    sleeps: Spans, steps: Spans, finishes: Ints, blocked_ns: float, seen_ns: float
) -> Stalls:
    """Returns the trainer's sleeps that nothing else explains, unless they are its own timers. It
    was off the CPU for `blocked_ns` of them, and was seen asleep for `seen_ns`. At the
    `finishes`, another thread ran out of work and began to wait for the trainer."""
    step = containing(steps, sleeps.start)
    sleeps, step = sleeps[step >= 0], step[step >= 0]
    if not len(sleeps):
        return Stalls.empty()
    order = np.sort(sleeps.duration)
    is_long = 2 * sleeps.duration >= order[np.searchsorted(np.cumsum(order), order.sum() / 2)]
    counts = np.bincount(step[is_long], minlength=len(steps))
    slept = sum_by(step, sleeps.duration * is_long, len(steps))
    quick, usual = np.percentile(slept[counts > 0], (5, 30))
    is_routine = np.bincount(counts)[1:].max() >= guess.SAME_ROUTINE_SHARE * len(steps)
    is_routine &= usual - quick <= guess.timer_jitter_ns(usual, int(np.median(counts)))
    # A steady supplier is polled equally often in each step, but is done just before the last poll.
    last = sleeps[is_long][np.roll(run_starts(step[is_long]), -1)]
    answered = np.count_nonzero(np.unique(containing(last, finishes)) >= 0)
    is_poll = np.median(counts) > 1 and answered >= guess.SAME_ROUTINE_SHARE * len(last)
    if is_routine and not is_poll:
        return Stalls.empty()
    weight = min(blocked_ns / order.sum(), 1) * guess.is_asleep(
        blocked_ns / order.sum(), seen_ns / order.sum()
    )
    return Stalls.of(sleeps.thread, sleeps.start, sleeps.end, weight=weight, count=1)


def busy_polls(holds: Causes, sites: list[Site]) -> Stalls:
    """Returns the parts of the trainer's holds in which it only asked whether something is done."""
    seen = {n: sites[n] for n in np.unique(holds.site).tolist() if sites[n].cause == "python"}
    polling = [n for n, site in seen.items() if guess.is_poll(site)]
    loops = {seen[n].stack[1:] for n in polling}
    polling += (
        n for n, site in seen.items() if site.stack[1:] in loops and guess.only_branches(site)
    )
    polls = holds[np.isin(holds.site, polling)]
    return Stalls.of(polls.thread, polls.start, polls.end, weight=polls.weight, site=polls.site)


def of_readers(
    threads: Threads, sleeps: Spans, channels: Stalls, holdups: Stalls
) -> Iterator[Stalls]:
    """The trainer may wait for a thread that reads from another. On busy cores many of that one's
    wakes come too late to be matched. Its usual writer is the suspect, if it has one."""
    listens = np.array([thread.listens for thread in threads.all], bool)
    is_reader = (listens | threads.only(channels.thread)) & ~threads.victims
    slept_ns = sum_by(sleeps.thread, sleeps.duration, len(threads)) * is_reader
    for reader in np.argsort(-slept_ns)[: min(_SUSPECTS_TRIED, np.count_nonzero(slept_ns))]:
        writers = channels.waker[channels.thread == reader]
        is_suspect = threads.only(writers) if len(writers) else threads.role != threads.role[reader]
        own = sleeps[sleeps.thread == reader]
        blocks = Stalls.of(own.thread, own.start, own.end, weight=1, count=1)
        yield from with_suspects(blocks, holdups[is_suspect[holdups.thread]])


def with_suspects(blocks: Stalls, holdups: Stalls) -> Iterator[Stalls]:
    """Gives each block the thread that was held up for most of it."""
    blocks = blocks[blocks.weight > 0]
    meanwhile = blocks.coverage().within(holdups) * holdups.weight
    totals = sum_by(holdups.thread, meanwhile, 1)
    waker = np.full(len(blocks), NOBODY)
    most: Floats = np.zeros(len(blocks))
    for thread in np.argsort(-totals)[: min(_SUSPECTS_TRIED, np.count_nonzero(totals))].tolist():
        own = holdups[holdups.thread == thread]
        ns = Coverage(own, own.weight).within(blocks)
        waker[ns > most] = thread
        most = np.maximum(most, ns)
    if suspicion := guess.suspicion(float(most @ blocks.weight) / max(blocks.ns.sum(), 1)):
        kind = np.full(len(blocks), kinds.SUSPECTED)
        found = replace(blocks, kind=kind, waker=waker, weight=blocks.weight * suspicion)
        yield found[waker != NOBODY]
