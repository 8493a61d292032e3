"""Threads of one role: how much of the GIL they need, and how many are worth having."""

import math
from collections import Counter

import numpy as np

from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.rank.workloads import at_once
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import Pool
from gilmon.intervals import Coverage, sum_by, union
from gilmon.model import Floats, Ints, Process, user_frame

_STAGES_KEPT = 5
# One more thread is worth having if this much of it would be put to use.
_WORTH_HAVING = 0.4


def find_pools(indirect: Indirect) -> list[Pool]:
    """Those of the training process, by the time that they held the GIL."""
    wakes, workloads = indirect.wakes, indirect.workloads
    process, lives = wakes.contentions[0].process, wakes.lives
    count, holds = len(process.threads), process.holds
    supplying = {t for groups in indirect.suppliers.values() for g in groups for t in g.tolist()}
    roles = np.where(wakes.hidden[:count] | (lives.duration[:count] == 0), -1, wakes.role[:count])
    groups = [np.flatnonzero(roles == role) for role in np.unique(roles[roles >= 0]).tolist()]

    def is_pool(group: Ints) -> bool:
        name = wakes.threads[group[0]].name
        is_first_of_many = group[0] in supplying and thread_role(name) != name
        return is_first_of_many or (len(group) > 1 and at_once(lives[group]) > 1)

    if not (groups := list(filter(is_pool, groups))):
        return []
    holding, held = (
        Coverage.weighted((holds, holds.density)),
        sum_by(holds.thread, holds.held, count),
    )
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
        cores = max(len(process.facts.cpus), 1)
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
            )
        )
    return sorted(pools, key=lambda pool: -pool.held_ns)


def _stages(process: Process, group: Ints, held_ns: float) -> list[tuple[str, float]]:
    """The pool's time with the GIL by the user's function, shared out as its contended part is."""
    blame = process.blame[np.isin(process.blame.thread, group)]
    folded = process.folded_blame[np.isin(process.folded_blame.holder, group)]
    weights: Floats = sum_by(
        np.append(blame.site, folded.site), np.append(blame.held, folded.caused), 0
    )
    stages: Counter[str] = Counter()
    for index in np.flatnonzero(weights).tolist():
        # A comprehension is part of the function around it.
        named = [f for f in process.sites[index].stack if not f.function.startswith("<")]
        if frame := user_frame(named) or process.sites[index].frame:
            stages[f"{frame.function} ({frame.file_name})"] += round(weights[index])
    total = max(stages.total(), 1)
    return [(name, held_ns * ns / total) for name, ns in stages.most_common(_STAGES_KEPT)]
