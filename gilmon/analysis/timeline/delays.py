"""Reads the stalls in which the GIL or the collector cost a thread time without any wait."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from msgspec import structs

from gilmon.activities import COLLECTIONS
from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline import kinds
from gilmon.analysis.timeline.readers import Reading, Source, causes_of, stalls_of
from gilmon.analysis.timeline.sleeps import find_sleeps
from gilmon.analysis.timeline.stalls import Causes, Stalls
from gilmon.intervals import containing, group, sum_by, time_within
from gilmon.model import UNKNOWN_SITE, Holds, Process, Spans, Thread
from gilmon.sites import Site

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def long_collections(source: Source) -> Reading:
    """A thread's own collections hold up the steps or the requests that depend on it. Each thread
    is a lane."""
    process = source.process
    threads = source.threads
    has_no_pace = threads.victims & ~threads.training & ~threads.serving
    found = process.activities.of_kind(*COLLECTIONS)
    found = found[~has_no_pace[found.thread + threads.first[source.number]]]
    found = found[found.duration > guess.LONG_COLLECTION_NS // 2]
    share = np.array(list(map(guess.walks_the_heap, found.duration.tolist())))
    # A finalizer may have to wait for the GIL, and a free-threaded collection for other threads.
    waited = time_within(found, process.waits)
    waited += time_within(found, process.folded_waits, process.folded_waits.density)
    share = share * np.maximum(1 - waited / found.duration, 0)
    first, same = group(found.thread, found.kind)
    pairs = zip(found.thread[first].tolist(), found.kind[first].tolist(), strict=True)
    site = np.array([source.add_site(_collecting(process, *pair)) for pair in pairs], np.int64)[
        same
    ]
    kind = kinds.LONG_COLLECTION
    return (
        stalls_of(found, kind, weight=share, lane=found.thread, site=site),
        causes_of(found, kind, lane=found.thread, site=site, held=found.duration * share),
    )


def _sampled_sites(process: Process, thread: int) -> Counter[Site]:
    own = process.blame[process.blame.thread == thread]
    held = sum_by(own.site, own.held, 0)
    return Counter({process.sites[site]: int(held[site]) for site in np.flatnonzero(held)})


def _collecting(process: Process, thread: int, generation: int) -> Site:
    own = process.threads[thread]
    frame = own.finalizer or own.collects_at
    pause = "requester" if process.facts.never_had_a_gil else None
    site = Site((frame,) if frame else (), is_finalizing=bool(own.finalizer))
    # Only while another thread waited are there whole stacks.
    sampled = (s for s, _ in _sampled_sites(process, thread).most_common() if s.cause == "gc")
    site = next((s for s in sampled if frame is None or s.frame == frame), site)
    return structs.replace(site, cause="gc", generation=generation, pause=pause)


def queues_behind_holders(source: Source) -> Reading:
    """The kernel may wake a thread on the holder's core, even beside an idle one. It then asks for
    the GIL only once it gets that core, so its wait shows as one for a CPU. Each pair of a thread
    and a holder is a lane.
    """
    process = source.process
    if len(process.threads) < 2:
        return Stalls.empty(), Causes.empty()
    shares = np.array([t.run_queue_ns / max(t.end - t.start, 1) for t in process.threads])
    chosen = np.argsort(-shares)[: guess.MOST_THREADS_TIMED].tolist()
    chosen = [thread for thread in chosen if guess.is_queueing(shares[thread])]
    found = Stalls.join([rows for thread in chosen for rows in _behind(process, thread)])
    causes: list[Causes] = []
    number_of = functools.cache(source.add_site)
    holders, found = found.lane, replace(found, lane=group(found.thread, found.lane)[1])
    for holder in np.unique(holders).tolist():
        own = found[holders == holder]
        sampled = _sampled_sites(process, holder)
        # If others waited for most of its time with the GIL, those holds are sampled and counted.
        held_ns = process.holds.held[process.holds.thread == holder].sum()
        is_sampled = guess.is_most(sampled.total(), held_ns)
        sites = sampled if is_sampled else _seen_sites(process.threads[holder], sampled)
        numbers, weights = np.array([(source.add_site(s), n) for s, n in sites.most_common()]).T
        # The holds are dealt out to the lines in proportion, and evenly through the run.
        turns = np.arange(len(own)) * _GOLDEN_RATIO % 1
        site = numbers[np.searchsorted(np.cumsum(weights), turns * weights.sum(), "right")]
        for row, known in _sites_in_their_holds(process, holder, own):
            site[row] = number_of(known)
        columns = {
            "lane": own.lane,
            "site": site,
            "held": own.longest * own.count,
            "holds": own.count * (not is_sampled),
            "longest": own.longest,
        }
        causes.append(causes_of(Spans.of(holder, own.start, own.end), kinds.GIL, **columns))
    return found, Causes.join(causes)


def _sites_in_their_holds(process: Process, holder: int, some: Spans) -> Iterator[tuple[int, Site]]:
    """If a thread waited for any part of the same hold, that tells what the holder did in it."""
    holds = process.holds[(process.holds.thread == holder) & (process.holds.count == 1)]
    blame = process.blame[(process.blame.thread == holder) & (process.blame.site != UNKNOWN_SITE)]
    blame = blame[np.argsort(blame.held, kind="stable")]
    longest = dict(zip(containing(holds, blame.start).tolist(), blame.site.tolist(), strict=True))
    for row, hold in enumerate(containing(holds, some.start).tolist()):
        if hold >= 0 and hold in longest:
            yield row, process.sites[longest[hold]]


def _behind(process: Process, thread: int) -> Iterator[Stalls]:
    """The kernel gives only the total of a thread's queueing. It is shared out over the holds that
    were under way until the thread came back."""
    is_own = process.holds.thread == thread
    own = process.holds[is_own]
    holds = process.holds[
        ~is_own & (process.holds.held >= guess.QUEUEING_HOLD_NS * process.holds.count)
    ]
    waits = Spans.join([process.waits, process.folded_waits])
    sleeps = find_sleeps(waits[waits.thread == thread], own)
    whole = holds[holds.count == 1]
    row = np.searchsorted(whole.start, sleeps.end) - 1
    sleeps, last = sleeps[row >= 0], whole[row[row >= 0]]
    start, end = np.maximum(last.start, sleeps.start), np.minimum(last.end, sleeps.end)
    pieces = Holds.of(last.thread, start, end, end - start, count=1)
    pieces = pieces[(sleeps.end - end <= guess.SHORTEST_SLEEP_NS) & (start < end)]
    pieces = Holds.join([pieces, holds[holds.count > 1]])

    # A thread that shares the core for work of its own queues about as long as it works.
    facts = process.threads[thread]
    queued_ns = min(facts.run_queue_ns, pieces.held.sum()) - max(facts.cpu_ns - own.held.sum(), 0)
    queued_ns *= guess.is_queueing(queued_ns / max(facts.end - facts.start, 1))
    if queued_ns > 0:
        yield stalls_of(
            Spans.of(thread, pieces.start, pieces.end),
            kinds.QUEUED,
            weight=pieces.density * queued_ns / pieces.held.sum(),
            lane=pieces.thread,
            count=pieces.count,
            longest=pieces.held / pieces.count,
        )


def _seen_sites(holder: Thread, sampled: Counter[Site]) -> Counter[Site]:
    """Holds that nobody waited for have only the rare looks at the holder's line. A sample from
    another time tells what it does there."""
    at_line = {site.line: site for site, _ in reversed(sampled.most_common())}
    seen = Counter({at_line.get((f.file, f.line), Site((f,))): n for f, n in holder.seen_holding})
    return +seen or +sampled or Counter({Site(): 1})
