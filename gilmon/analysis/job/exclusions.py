"""What must not count in a job's figures: start-up, and one rank's wait for another's profiler."""

import statistics
from collections import Counter

from msgspec.structs import replace

from gilmon.analysis.summary import RankSummary, Syncs

_SLOWER = 10
_FEWEST_STEPS = 5


def _begins_with_start_up(rank: RankSummary) -> bool:
    steps = rank.steps
    if len(steps.number) < _FEWEST_STEPS or steps.number[0] != 0:
        return False
    lost = steps.lost
    work = [duration - ns for duration, ns in zip(steps.duration, lost, strict=True)]
    # Where nothing marks the loop's beginning, step 0 has the imports in it. Steps that the GIL has
    # made long must not hide that.
    usual = steps.duration if rank.main.facts.explicit_steps or steps.before else work
    return work[0] > max(_SLOWER * statistics.median(usual), lost[0])


def first_steady_step(ranks: list[RankSummary]) -> int:
    """The number from which steps count towards means and shares."""
    return int(any(map(_begins_with_start_up, ranks)))


def start_up_share(rank: RankSummary, first_steady: int) -> float:
    """How much of the recording passed before the training got going."""
    steps, main = rank.steps, rank.main
    if steps.number[:1] != [0]:
        return 0
    spent = steps.before + sum(steps.duration[:first_steady])
    return spent / max(main.end - main.start - main.own_work_ns, spent, 1)


def without_others_pauses(ranks: list[RankSummary]) -> list[RankSummary]:
    """Takes one rank's profiler pause out of the figures of the ranks that waited for it."""
    longest: dict[int, int] = {}
    for step, pause in (row for rank in ranks for row in rank.steps.pauses.items()):
        longest[step] = max(longest.get(step, 0), pause)
    return [_adjusted(rank, longest) for rank in ranks] if longest else ranks


def _adjusted(rank: RankSummary, longest: dict[int, int]) -> RankSummary:
    excused: Counter[int] = Counter()

    def shortened(syncs: Syncs) -> Syncs:
        inside = list(syncs.inside)
        for row, step in enumerate(syncs.step):
            if step in longest:
                waited = min(longest[step] - rank.steps.pauses.get(step, 0), inside[row])
                inside[row] -= waited
                excused[step] = max(excused[step], waited)
        return replace(syncs, inside=inside)

    torch_syncs, own_syncs = shortened(rank.torch_syncs), shortened(rank.own_syncs)
    rows = zip(rank.steps.number, rank.steps.duration, strict=True)
    duration = [max(ns - excused[step], 0) if step in excused else ns for step, ns in rows]
    steps = replace(rank.steps, duration=duration)
    return replace(rank, steps=steps, torch_syncs=torch_syncs, own_syncs=own_syncs)
