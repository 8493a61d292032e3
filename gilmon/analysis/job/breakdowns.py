"""The job's figures by rank, thread, step and stack, as its tables and charts need them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from gilmon.analysis.job.results import Job
from gilmon.analysis.job.stragglers import Straggler, step_matrix
from gilmon.analysis.summary import FlameFrame, Holder, RankSummary
from gilmon.model import Floats, Ints


@dataclass
class Lateness:
    """The steps in which one rank came last for one cause."""

    steps: int
    late_ns: int
    worst: Straggler


def lateness(stragglers: Iterable[Straggler]) -> list[Lateness]:
    """The latest in all first."""
    groups: dict[tuple[int, str], list[Straggler]] = defaultdict(list)
    for straggler in stragglers:
        groups[straggler.rank, straggler.cause].append(straggler)
    totals = (
        Lateness(len(own), sum(late.late_ns for late in own), max(own, key=lambda s: s.late_ns))
        for own in groups.values()
    )
    return sorted(totals, key=lambda total: -total.late_ns)


def ranked_holders(job: Job) -> list[tuple[RankSummary, Holder]]:
    holders = ((rank, holder) for rank in job.ranks for holder in rank.holders)
    return sorted(holders, key=lambda pair: -pair[1].cost_ns)


@dataclass
class StepGrid:
    """A row for each rank that has steps, and a column for each step."""

    ranks: list[int | None]
    steps: Ints
    duration: Floats
    gil_wait: Floats


def step_grid(job: Job) -> StepGrid:
    ranks = [rank for rank in job.ranks if rank.steps.number]
    steps = np.unique(np.concatenate([rank.steps.number for rank in ranks]))
    duration = step_matrix(steps, [(rank.steps.number, rank.steps.duration) for rank in ranks])
    wait = step_matrix(steps, [(rank.steps.number, rank.steps.lost) for rank in ranks])
    numbers = [rank.rank for rank in ranks]
    return StepGrid(numbers, steps, np.nan_to_num(duration), np.nan_to_num(wait))


@dataclass
class FlameNode:
    caused_ns: float = 0
    children: dict[FlameFrame, "FlameNode"] = field(default_factory=dict)


def flame_tree(job: Job) -> FlameNode:
    root = FlameNode()
    for flame in (flame for rank in job.ranks for flame in rank.flames):
        for path, caused_ns in flame.paths:
            node = root
            root.caused_ns += caused_ns
            for index in path:
                node = node.children.setdefault(flame.frames[index], FlameNode())
                node.caused_ns += caused_ns
    return root
