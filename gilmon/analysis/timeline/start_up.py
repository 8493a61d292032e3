"""Finds where the training loop begins. What comes before is imports, set-up and warm-up."""

import numpy as np

from gilmon.activities import Activity
from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline.clipping import within
from gilmon.analysis.timeline.threads import runs_the_programs_loop
from gilmon.intervals import Coverage, union
from gilmon.model import Ints, Process, Rank, Spans, Steps, is_helper


def serving_start(rank: Rank) -> int | None:
    """Returns when a server first listened, or else when the program's loop began. What came
    before, such as loading a model, kept no request waiting."""
    main = rank.processes[0]
    pairs = ((thread, process) for process in rank.processes for thread in process.threads)
    loops = [t.loop for t, process in pairs if t.loop and runs_the_programs_loop(t, process)]
    listened = [loop.listened for loop in loops if loop.listened is not None]
    # A block of the user's may begin inside a callback, and the loop is seen only after that.
    began = [loop.start for loop in loops if main.facts.is_whole_program]
    start = min(listened or began, default=main.start)
    is_long = main.start + guess.LEAST_START_UP_NS <= start < main.end
    return start if is_long and not main.facts.is_attached else None


def loop_start(process: Process, found: Steps) -> int:
    """It begins in step 0 or after an early step. Without steps it is where the imports end."""
    # torch's numbered steps may be those of a few windows only.
    steps = process.steps if len(process.steps) else found
    if len(steps) < 2:
        return _imports_end(process, steps)
    if steps.number[0] != 0:
        return process.start
    facts = process.facts
    end = int(steps.end[0])
    fewest = guess.FEWEST_MARKED_STEPS if facts.explicit_steps else guess.FEWEST_STEPS
    work = _work(process, steps[1:])
    # The program's own marks say what a step is. Otherwise steps that the GIL has made long must
    # not hide the imports in the first.
    usual = np.median(steps.duration[1:] if facts.explicit_steps else work)

    early = min(len(steps) // guess.FEWEST_MARKED_STEPS, guess.EARLY_STEPS)
    limit = max(
        guess.START_UP_SLOWER * np.median(steps.duration[1:]),
        2 * work[early:].max(),
        guess.LEAST_START_UP_NS,
    )
    if facts.is_whole_program and len(late := np.flatnonzero(work[:early] > limit)):
        return int(steps.end[late[-1] + 1])

    def is_slow(since: int, usual_ns: float) -> bool:
        first = Spans.of(steps.thread[:1], since, end)
        return len(steps) >= fewest and bool(
            _work(process, first)[0] > guess.START_UP_SLOWER * usual_ns
        )

    is_long = end - process.start >= guess.LEAST_START_UP_NS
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
    is_long = process.facts.is_whole_program and end - process.start >= guess.LEAST_START_UP_NS
    return end if is_long else process.start


def _work(process: Process, steps: Spans) -> Ints:
    """Returns each one's time less gilmon's own work and the stepping threads' waits."""
    waits = process.waits[np.isin(process.waits.thread, steps.thread)]
    folded = process.folded_waits[np.isin(process.folded_waits.thread, steps.thread)]
    away = union(Spans.join([waits, process.activities.of_kind(Activity.OWN_WORK)]))
    return (
        steps.duration
        - Coverage(away).within(steps)
        - Coverage(folded, folded.density).within(steps)
    )


def _as_many_releases_back(process: Process, steps: Steps) -> int:
    """A step gives up the GIL once for each op, however long it waits for it. So step 0 is taken
    to begin as many releases before its end as a usual step has."""
    holds = process.holds[process.holds.thread == steps.thread[0]]
    end = int(steps.end[0])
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
