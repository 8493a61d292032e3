"""Threads that the victims themselves keep waiting. If a victim polls for what such a thread
makes, no lock tells of it."""

import numpy as np

from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.roles import common_name
from gilmon.analysis.rows import typical_site
from gilmon.analysis.summary import StarvedThread
from gilmon.intervals import Coverage, sum_by, union
from gilmon.model import NOBODY, Blocks, Spans

_STARVED_SHARE = 0.25
# It is kept waiting for at least this share of the steps' time too.
_TRAINING_SHARE = 0.1
# A thread that is blocked on a victim for this share of its time is ahead of it.
_AHEAD_SHARE = 0.05


def most_starved(wakes: Wakes, steps: Spans) -> StarvedThread | None:
    contention = wakes.contentions[0]
    process, victims, count = contention.process, contention.victims, len(contention.victims)
    by_victims = process.blame[victims[process.blame.thread]]
    folded = contention.folded_blame[victims[contention.folded_blame.holder]]
    waits = contention.waits[~(victims | contention.hidden)[contention.waits.thread]]
    folded = folded[~(victims | contention.hidden)[folded.thread] & ~process.in_pause(folded.site)]
    if not len(waits) and not len(folded):
        return None
    kept = Coverage.weighted((by_victims, by_victims.density)).within(waits)
    kept_ns = sum_by(waits.thread, kept, count) + sum_by(folded.thread, folded.caused, count)

    blocks = Blocks.join([wakes.blocks, wakes.folded])
    blocked = np.append(wakes.blocks.duration, wakes.folded.blocked)
    is_link = (blocks.waker != NOBODY) & wakes.victims[blocks.waker]
    ahead_ns = sum_by(blocks.thread, blocked * is_link, count)[:count]
    # Where a victim is blocked on it, its waits are on the path and count as indirect.
    is_awaited = (blocks.waker != NOBODY) & wakes.victims[blocks.thread]
    awaited_ns = sum_by(blocks.waker[is_awaited], blocked[is_awaited], count)[:count]
    role, lives = wakes.role[:count], wakes.lives[:count]
    kept_ns, life_ns, linked_ns = (
        sum_by(role, column, 0) for column in (kept_ns, lives.duration, ahead_ns + awaited_ns)
    )
    share = kept_ns / np.maximum(life_ns, 1) * (linked_ns < _AHEAD_SHARE * life_ns)
    training_ns = steps.duration[1:].sum() if len(steps) > 1 else process.end - process.start
    share *= kept_ns >= _TRAINING_SHARE * training_ns
    if share.max() < _STARVED_SHARE:
        return None

    is_member = role == share.argmax()
    folded = folded[is_member[folded.thread]]
    caused = Coverage(union(waits[is_member[waits.thread]])).within(by_victims) * by_victims.density
    by_site = sum_by(np.append(by_victims.site, folded.site), np.append(caused, folded.caused), 0)
    by_line: dict[object, list[int]] = {}
    for site in np.flatnonzero(by_site).tolist():
        frame = process.sites[site].frame
        by_line.setdefault(frame and (frame.file, frame.line), []).append(site)
    sites = max(by_line.values(), key=lambda sites: by_site[sites].sum())
    is_most = 2 * by_site[sites].sum() > by_site.sum()
    return StarvedThread(
        thread=common_name(process.threads[t].name for t in np.flatnonzero(is_member).tolist()),
        share=float(share.max()),
        site=typical_site([(process.sites[site], by_site[site]) for site in sites])
        if is_most
        else None,
    )
