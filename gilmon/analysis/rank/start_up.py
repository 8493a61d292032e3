"""Finds where the training loop begins. What comes before is imports, set-up and warm-up."""

import numpy as np

from gilmon.activities import Activity
from gilmon.analysis.rank.clipping import within
from gilmon.intervals import Coverage, union
from gilmon.model import Ints, Process, Spans, Steps, is_helper

_SLOWER = 10
_EARLY_STEPS = 3
_LEAST_NS = 100_000_000
_FEWEST_MARKED_STEPS, _FEWEST_STEPS = 5, 3


def loop_start(process: Process, found: Steps) -> int:
    """In step 0 or at the end of an early step. Without steps, where the imports end."""
    # torch's numbered steps may be those of a few windows only.
    steps = process.steps if len(process.steps) else found
    if len(steps) < 2:
        return _imports_end(process, steps)
    if steps.number[0] != 0:
        return process.start
    facts, end = process.facts, int(steps.end[0])
    fewest = _FEWEST_MARKED_STEPS if facts.explicit_steps else _FEWEST_STEPS
    work = _work(process, steps[1:])
    # The program's own marks say what a step is. Otherwise steps that the GIL has made long must
    # not hide the imports in the first.
    usual = np.median(steps.duration[1:] if facts.explicit_steps else work)

    # A trial step before the set-up, or a compiler that starts over, makes a later one long.
    early = min(len(steps) // _FEWEST_MARKED_STEPS, _EARLY_STEPS)
    limit = max(_SLOWER * np.median(steps.duration[1:]), 2 * work[early:].max(), _LEAST_NS)
    if facts.is_whole_program and len(late := np.flatnonzero(work[:early] > limit)):
        return int(steps.end[late[-1] + 1])

    def is_slow(since: int, usual_ns: float) -> bool:
        first = Spans.of(steps.thread[:1], since, end)
        return len(steps) >= fewest and bool(_work(process, first)[0] > _SLOWER * usual_ns)

    is_long = end - process.start >= _LEAST_NS
    if not facts.is_whole_program and not (is_long and is_slow(process.start, usual)):
        return process.start
    if facts.explicit_steps and not facts.is_whole_program:
        return end
    start = _as_many_releases_back(process, steps)
    # A step may begin with work that releases nothing.
    start -= max(
        int(np.median(work) - _work(process, Spans.of(steps.thread[:1], start, end))[0]), 0
    )
    start = max(start, int(steps.start[0]))
    return end if is_slow(start, float(np.median(steps.duration[1:]))) else start


def _imports_end(process: Process, steps: Steps) -> int:
    """No wait is left out, because with no loop to go by it may be what the user is after."""
    waits = Spans.join([process.waits, process.folded_waits])
    helpers = [index for index, thread in enumerate(process.threads) if is_helper(thread.name)]
    limits = np.append(waits.start[~np.isin(waits.thread, helpers)], steps.end - 1)
    end = min(process.start + process.facts.imports_ns, int(limits.min(initial=process.end)))
    is_long = process.facts.is_whole_program and end - process.start >= _LEAST_NS
    return end if is_long else process.start


def _work(process: Process, steps: Spans) -> Ints:
    """Each one's time less gilmon's own work and the stepping threads' waits."""
    waits = process.waits[np.isin(process.waits.thread, steps.thread)]
    folded = process.folded_waits[np.isin(process.folded_waits.thread, steps.thread)]
    away = union(Spans.join([waits, process.activities.of_kind(Activity.OWN_WORK)]))
    return steps.duration - Coverage.weighted((away, 1), (folded, folded.density)).within(steps)


def _as_many_releases_back(process: Process, steps: Steps) -> int:
    """A step gives up the GIL once for each op, however long it waits for it. So step 0 is taken
    to begin as many releases before its end as a usual step has."""
    holds, end = process.holds[process.holds.thread == steps.thread[0]], int(steps.end[0])
    releases = np.append(0, np.cumsum(holds.count))
    usual = int(np.median(np.diff(releases[np.searchsorted(holds.end, steps.end)])))
    if not usual:
        return end - int(np.median(steps.duration[1:]))
    first = within(holds, process.start, end)
    # The hold in which the step ends has no release in it.
    is_open = len(first) and first.end[-1] == end
    to_go = np.cumsum(first.count[::-1])[::-1] - is_open
    if not len(rows := np.flatnonzero(to_go >= usual)):
        return process.start
    row = rows[-1]
    skipped = (to_go[row] - usual + 1) / first.count[row]
    return int(first.start[row]) + int(skipped * first.duration[row])
