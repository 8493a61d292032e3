"""The job's figures by rank, thread, step and stack, as its tables and charts need them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from gilmon.analysis.job.results import Job
from gilmon.analysis.job.stragglers import Straggler, step_matrix
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import FlameFrame, Holder, RankSummary, ThreadSummary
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
class Role:
    """The threads of one role in a rank's training process, or in its workers."""

    rank: int | None
    worker: str
    count: int
    total: ThreadSummary


def ranked_roles(job: Job) -> list[Role]:
    """The victims by their wait, and then the others by the time that they held the GIL."""
    members: dict[object, list[tuple[int | None, str, ThreadSummary]]] = defaultdict(list)
    for rank in job.ranks:
        for process in rank.processes:
            worker = process.facts.name if process.facts.is_worker else ""
            for thread in process.threads:
                key = id(rank), thread_role(worker), thread_role(thread.name), thread.is_victim
                members[key].append((rank.rank, worker, thread))
    roles = []
    for rows in members.values():
        numbers, workers, threads = zip(*rows, strict=True)
        summed = ("held_ns", "waited_ns", "acquisitions", "run_queue_ns")
        total = replace(
            threads[0],
            name=common_name(thread.name for thread in threads),
            max_wait_ns=max(thread.max_wait_ns for thread in threads),
            **{name: sum(getattr(thread, name) for thread in threads) for name in summed},
        )
        roles.append(Role(numbers[0], common_name(workers), len(threads), total))

    def place(thread: ThreadSummary) -> tuple[bool, int, int]:
        return not thread.is_victim, -thread.waited_ns * thread.is_victim, -thread.held_ns

    return sorted(roles, key=lambda role: place(role.total))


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
