"""Tells imports, set-up and warm-up from training, so that they do not dilute its figures."""

import statistics

from gilmon.analysis.summary import RankSummary, Steps

_SLOWER = 10
_FEWEST_STEPS = 5


def _begins_with_start_up(steps: Steps) -> bool:
    if len(steps.number) < _FEWEST_STEPS or steps.number[0] != 0:
        return False
    work = steps.duration[0] - steps.gil_wait[0]
    return work > max(_SLOWER * statistics.median(steps.duration), steps.gil_wait[0])


def first_steady_step(ranks: list[RankSummary]) -> int:
    """The number from which steps count towards means and shares."""
    return int(any(_begins_with_start_up(rank.steps) for rank in ranks))


def start_up_share(rank: RankSummary, first_steady: int) -> float:
    """How much of the recording passed before the training got going."""
    steps, main = rank.steps, rank.main
    if steps.number[:1] != [0]:
        return 0
    spent = steps.before + sum(steps.duration[:first_steady])
    return spent / max(main.end - main.start - main.own_work_ns, spent, 1)
