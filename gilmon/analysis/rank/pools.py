"""Threads of one role: how much of the GIL they need, and how many are worth having."""

import math
from collections import Counter, defaultdict

import numpy as np

from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.rank.wakes import FEEDER, Wakes
from gilmon.analysis.rank.workloads import at_once
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import Pool
from gilmon.intervals import Coverage, sum_by, union
from gilmon.intervals import group as group_rows
from gilmon.model import NOBODY, Blocks, Ints, Process, is_pin_memory
from gilmon.sites import stage_frame

_STAGES_KEPT = 5
_FEWEST_WAKES = 10
_NOTICEABLE_SHARE = 0.01
# One more thread is worth having if this much of it would be put to use.
_WORTH_HAVING = 0.4


def find_pools(indirect: Indirect) -> list[Pool]:
    """Those of the training process, by the time that they held the GIL."""
    wakes, workloads = indirect.wakes, indirect.workloads
    process, lives = wakes.contentions[0].process, wakes.lives
    count, holds = len(process.threads), process.holds
    held = sum_by(holds.thread, holds.held, count)
    # Suppliers of one role and place are the stages of a pipeline, which cannot share their work.
    stages = Counter((s.place, wakes.role[s.threads[0]]) for s in indirect.suppliers)
    pipelines = {role for (_, role), times in stages.items() if times > 1}
    supplying = {thread for supplier in indirect.suppliers for thread in supplier.threads.tolist()}
    roles = np.where(wakes.hidden[:count] | (lives.duration[:count] == 0), -1, wakes.role[:count])

    def is_pool(group: Ints) -> bool:
        name, supplies = wakes.threads[group[0]].name, not supplying.isdisjoint(group.tolist())
        if name == FEEDER:  # Each of multiprocessing's queues has one.
            return False
        if thread_role(name) == "Thread-N" and _are_strangers(process, group):
            return False
        if len(group) == 1 or at_once(lives[group]) == 1:
            return supplies and thread_role(name) != name and not is_pin_memory(name)
        return supplies or held[group].sum() >= _NOTICEABLE_SHARE * (process.end - process.start)

    groups = [np.flatnonzero(roles == role) for role in set(roles.tolist()) - pipelines - {-1}]
    if not (groups := list(filter(is_pool, groups))):
        return []
    groups = [group for group in groups if not _are_stages(wakes, group)]
    holding = Coverage.weighted((holds, holds.density))
    cpu, idle = workloads.cpu_ns(lives), workloads.idle_ns(lives)
    queued = np.array([thread.run_queue_ns for thread in wakes.threads])
    asleep = np.maximum(lives.duration - idle - cpu - queued, 0)
    pools = []
    for group in groups:
        alive = union(lives[group])
        span, others = max(int(alive.duration.sum()), 1), np.ones(len(lives), bool)
        others[group] = False
        # The rest of the training's work grows with the pool's.
        needed = others & (wakes.victims | np.isin(np.arange(len(lives)), [*supplying]))
        share = Coverage(alive).within(lives) / np.maximum(lives.duration, 1)
        own_cpu, busy = cpu[group].sum(), (cpu + asleep)[group].sum()
        # A holder that has lost its core would not, with fewer threads.
        own_gil = np.minimum(held[group], (cpu + asleep)[group]).sum()
        by_gil = busy / max(own_gil + (held * share[:count])[needed[:count]].sum(), 1)
        cores = process.facts.cores or 1
        by_cores = cores * busy / max(own_cpu + (cpu * share)[needed].sum(), 1)
        pools.append(
            Pool(
                name=common_name(wakes.threads[thread].name for thread in group.tolist()),
                threads=len(group),
                at_once=at_once(lives[group]),
                gil_busy_share=min(float(holding.within(alive).sum()) / span, 1),
                held_ns=float(held[group].sum()),
                stages=_stages(process, group, float(held[group].sum())),
                useful_threads=max(math.ceil(min(by_gil, by_cores) - _WORTH_HAVING), 1),
                limit="gil" if by_gil < by_cores else "cores",
                supplies=not supplying.isdisjoint(group.tolist()),
            )
        )
    # A thread that is alone is a pool only if it should have company.
    pools = [pool for pool in pools if max(pool.at_once, pool.useful_threads) > 1]
    return sorted(pools, key=lambda pool: -pool.held_ns)


def _are_strangers(process: Process, group: Ints) -> bool:
    """Every subclass of Thread gets the same default name, whatever library it is from."""
    seen = []
    for thread in group.tolist():
        sites = np.unique(process.blame.site[process.blame.thread == thread]).tolist()
        frames = [stage_frame(process.sites[site].stack) for site in sites]
        frames += (frame for frame, _ in process.threads[thread].seen_holding)
        seen.append({f.file for f in frames if f and f.file_name != "threading.py"})
    files = Counter(file for some in seen for file in some)
    return sum(map(bool, seen)) > 1 and max(files.values()) == 1


def _are_stages(wakes: Wakes, group: Ints) -> bool:
    """The threads of a pool take work from the same others, or hand it to them. The stages of a
    pipeline do neither."""
    blocks = Blocks.join([wakes.blocks, wakes.folded])
    counts = np.append(np.ones(len(wakes.blocks)), wakes.folded.count)
    is_link = (blocks.waker != NOBODY) & wakes.await_signals(blocks)
    linked: set[int] = set()
    most_alike = 0
    for own, other in ((blocks.waker, blocks.thread), (blocks.thread, blocks.waker)):
        rows = np.flatnonzero(is_link & np.isin(own, group))
        first, same = group_rows(own[rows], wakes.role[other[rows]])
        regular = rows[first[sum_by(same, counts[rows], len(first)) >= _FEWEST_WAKES]]
        linked.update(own[regular].tolist())
        most_alike = max(most_alike, np.bincount(wakes.role[other[regular]], minlength=1).max())
    return 0 < 2 * most_alike <= len(linked)


def _stages(process: Process, group: Ints, held_ns: float) -> list[tuple[str, float]]:
    """The pool's time with the GIL, by the user's function. The time in which others waited is
    sampled far more closely than the rest, so each part is shared out by its own samples."""
    blame = process.blame[np.isin(process.blame.thread, group)]
    folded = process.folded_blame[np.isin(process.folded_blame.holder, group)]
    by_site = sum_by(np.append(blame.site, folded.site), np.append(blame.held, folded.caused), 0)
    contended = [(stage_frame(process.sites[s].stack), by_site[s]) for s in np.flatnonzero(by_site)]
    calm = [pair for thread in group.tolist() for pair in process.threads[thread].seen_holding]
    contended_ns = min(by_site.sum(), held_ns)
    stages: dict[str, float] = defaultdict(float)
    for samples, total_ns in ((contended, contended_ns), (calm, held_ns - contended_ns)):
        known = [(frame, weight) for frame, weight in samples if frame]
        scale = total_ns / max(sum(weight for _, weight in known), 1)
        for frame, weight in known:
            stages[f"{frame.function} ({frame.file_name})"] += float(weight * scale)
    return sorted(stages.items(), key=lambda stage: -stage[1])[:_STAGES_KEPT]
