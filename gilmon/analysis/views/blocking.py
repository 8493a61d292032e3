"""The wait caused at each site, and by each thread to each other one."""

from collections import Counter

import numpy as np

from gilmon.analysis.roles import thread_role
from gilmon.analysis.timeline import Costs, Timeline, blame
from gilmon.intervals import group, rows_by, sum_by
from gilmon.sites import Site

_SITES_KEPT = 200
_THREADS_KEPT = 12


def costly_stacks(costs: Costs) -> list[tuple[str, Site | None, float]]:
    """A row with no site stands for those of its thread that are too minor to keep."""
    causes = costs.timeline.causes
    threads = costs.threads
    first, same = group(threads.role[causes.thread], causes.site)
    caused = sum_by(same, costs.total, 0)
    names = list(map(threads.common_name, rows_by(threads.role)))
    totals: Counter[tuple[str, Site | None]] = Counter()
    for position, row in enumerate(np.argsort(-caused, kind="stable")[: np.count_nonzero(caused)]):
        thread = causes.thread[first[row]]
        site = costs.timeline.sites[causes.site[first[row]]]
        name = " in ".join(
            filter(None, (names[threads.role[thread]], thread_role(threads.worker(thread))))
        )
        totals[name, site if position < _SITES_KEPT else None] += round(caused[row])
    return [(*key, ns) for key, ns in totals.items()]


def who_blocks_whom(timeline: Timeline) -> list[tuple[str, str, float]]:
    """Returns rows of the holder, the waiter and the wait caused, for the training process."""
    threads = timeline.threads
    waits = timeline.waits
    role = np.where((threads.process_of == 0) & ~threads.hidden, threads.role, -1)[waits.thread]
    waited = sum_by(role + 1, waits.ns, 0)[1:]
    names = list(map(threads.common_name, rows_by(threads.role)))
    rows = []
    for waiter in np.argsort(-waited)[: min(_THREADS_KEPT, np.count_nonzero(waited))]:
        caused = blame(waits[role == waiter], timeline.causes)
        by_holder = sum_by(threads.role[timeline.causes.thread], caused, 0)
        rows += [(names[r], names[waiter], float(by_holder[r])) for r in np.flatnonzero(by_holder)]
    return sorted(rows, key=lambda row: -row[2])[: _THREADS_KEPT**2]
