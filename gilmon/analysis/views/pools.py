"""Threads of one role: how much of the GIL they need, and how many are worth having."""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import Pool, PoolLimit
from gilmon.analysis.timeline import Needs, Paths, Timeline, blame
from gilmon.analysis.timeline.readers import FEEDER
from gilmon.intervals import Coverage, group, most_at_once, rows_by, sum_by, union
from gilmon.model import Ints, is_pin_memory
from gilmon.sites import stage_frame

_STAGES_KEPT = 5
_NOTICEABLE_SHARE = 0.01


def find_pools(paths: Paths, size_of: Callable[[Paths, Ints], tuple[int, PoolLimit]]) -> list[Pool]:
    """Finds those of the training process, in order of the time that they held the GIL."""
    timeline = paths.timeline
    threads = paths.timeline.threads
    process = threads.processes[0]
    lives = threads.working_lives
    in_main = threads.process_of == 0
    held = sum_by(process.holds.thread, process.holds.held, len(threads))
    # Suppliers of one role and place are the stages of a pipeline, which cannot share their work.
    stages = Counter((s.place, threads.role[s.threads[0]]) for s in paths.suppliers)
    pipelines = [role for (_, role), times in stages.items() if times > 1]
    supplies = threads.only([thread for supplier in paths.suppliers for thread in supplier.threads])
    counts = in_main & ~threads.hidden & (lives.duration > 0) & ~np.isin(threads.role, pipelines)

    def is_pool(members: Ints) -> bool:
        name = threads.all[members[0]].name
        # Each of multiprocessing's queues has a feeder.
        if name == FEEDER or (
            thread_role(name) == "Thread-N" and _are_strangers(timeline, members)
        ):
            return False
        if len(members) == 1 or most_at_once(lives[members]) == 1:
            return (
                bool(supplies[members].any())
                and thread_role(name) != name
                and not is_pin_memory(name)
            )
        is_busy = held[members].sum() >= _NOTICEABLE_SHARE * (process.end - process.start)
        return bool(is_busy or supplies[members].any())

    groups = [
        some for some in rows_by(np.where(counts, threads.role, -1)) if len(some) and is_pool(some)
    ]
    if not (groups := [members for members in groups if not _are_stages(timeline, members)]):
        return []
    pools = []
    for members in groups:
        alive = union(lives[members])
        useful_threads, limit = size_of(paths, members)
        in_use_ns = Coverage(alive).within(process.holds) @ process.holds.density
        pools.append(
            Pool(
                name=threads.common_name(members),
                threads=len(members),
                at_once=most_at_once(lives[members]),
                gil_busy_share=min(float(in_use_ns / max(alive.duration.sum(), 1)), 1),
                held_ns=float(held[members].sum()),
                stages=_stages(timeline, members, float(held[members].sum())),
                useful_threads=useful_threads,
                limit=limit,
                supplies=bool(supplies[members].any()),
            )
        )
    # A thread that is alone is a pool only if it should have company.
    pools = [pool for pool in pools if max(pool.at_once, pool.useful_threads) > 1]
    return sorted(pools, key=lambda pool: -pool.held_ns)


def _are_strangers(timeline: Timeline, members: Ints) -> bool:
    """Every subclass of Thread gets the same default name, whatever library it is from."""
    seen = []
    for thread in members.tolist():
        sites = np.unique(timeline.causes.site[timeline.causes.thread == thread]).tolist()
        frames = [stage_frame(timeline.sites[site].stack) for site in sites]
        frames += (frame for frame, _ in timeline.threads.all[thread].seen_holding)
        seen.append({f.file for f in frames if f and f.file_name != "threading.py"})
    files = Counter(file for some in seen for file in some)
    return sum(map(bool, seen)) > 1 and max(files.values()) == 1


def _are_stages(timeline: Timeline, members: Ints) -> bool:
    """The threads of a pool take work from the same others, or hand it to them. The stages of a
    pipeline do neither."""
    role = timeline.threads.role
    wakes = timeline.wakes[~timeline.wakes.are(Needs.TURN)]
    linked: set[int] = set()
    most_alike = 0
    for own, other in ((wakes.waker, wakes.thread), (wakes.thread, wakes.waker)):
        rows = np.flatnonzero(np.isin(own, members))
        first, same = group(own[rows], role[other[rows]])
        regular = rows[first[sum_by(same, wakes.count[rows], 0) >= guess.FEWEST_POOL_WAKES]]
        linked.update(own[regular].tolist())
        most_alike = max(most_alike, np.bincount(role[other[regular]], minlength=1).max())
    return bool(most_alike) and not guess.is_most(most_alike, len(linked))


def _stages(timeline: Timeline, members: Ints, held_ns: float) -> list[tuple[str, float]]:
    """Divides the pool's time with the GIL by the user's function. The time in which others waited
    is sampled far more closely than the rest, so each part is shared out by its own samples."""
    causes = timeline.causes
    waits = timeline.waits[timeline.threads.process_of[timeline.waits.thread] == 0].as_one()
    by_site = sum_by(causes.site, blame(waits, causes) * np.isin(causes.thread, members), 0)
    contended = [
        (stage_frame(timeline.sites[s].stack), by_site[s]) for s in np.flatnonzero(by_site)
    ]
    calm = [pair for thread in members for pair in timeline.threads.all[thread].seen_holding]
    contended_ns = min(by_site.sum(), held_ns)
    stages: dict[str, float] = defaultdict(float)
    for samples, total_ns in ((contended, contended_ns), (calm, held_ns - contended_ns)):
        known = [(frame, weight) for frame, weight in samples if frame]
        scale = total_ns / max(sum(weight for _, weight in known), 1)
        for frame, weight in known:
            stages[f"{frame.function} ({frame.file_name})"] += float(weight * scale)
    return sorted(stages.items(), key=lambda stage: -stage[1])[:_STAGES_KEPT]
