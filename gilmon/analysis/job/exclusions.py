"""One rank's wait for another's profiler must not count in a job's figures."""

from collections import Counter

from msgspec.structs import replace

from gilmon.analysis.summary import RankSummary, Syncs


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
