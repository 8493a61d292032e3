"""The job's threads by role. The same thread of every rank, or of every worker, is one role."""

from collections.abc import Hashable
from dataclasses import dataclass

from gilmon.analysis.roles import common_name, role_key
from gilmon.analysis.rows import grouped, summed
from gilmon.analysis.summary import ProcessSummary, RankSummary, ThreadSummary
from gilmon.analysis.what_if import Outcome, Spared

_TIMES = ("life_ns", "held_ns", "waited_ns", "cpu_ns", "run_queue_ns", "caused_ns")


@dataclass(slots=True)
class Member:
    rank: int | None
    process: ProcessSummary
    thread: ThreadSummary
    # It would be spared this if nobody waited.
    lost: Spared

    @property
    def worker(self) -> str:
        return self.process.worker

    @property
    def key(self) -> Hashable:
        return role_key(self.worker, self.thread.name), self.thread.is_victim

    @property
    def share(self) -> float:
        return self.lost.best / max(self.thread.life_ns, 1)

    @property
    def hand_off_share(self) -> float:
        return (self.lost.best - self.lost.cautious) / max(self.thread.life_ns, 1)

    @property
    def queued_share(self) -> float:
        return min(self.thread.run_queue_ns / max(self.thread.life_ns, 1), 1)


@dataclass(eq=False)
class Role:
    worker: str
    members: list[Member]
    total: ThreadSummary
    # These lost the most to the GIL, and to the run queue.
    worst: Member
    most_queued: Member


def _members(ranks: list[RankSummary], outcome: Outcome, rows: str) -> list[Member]:
    return [
        Member(rank.rank, process, thread, outcome.spared(index, thread))
        for index, rank in enumerate(ranks)
        for process in rank.processes
        for thread in getattr(process, rows)
    ]


def find_victims(ranks: list[RankSummary], outcome: Outcome) -> list[Member]:
    """Puts the one that lost most first, but an event loop before the threads that work for it."""
    victims = _members(ranks, outcome, "victims")
    return sorted(
        victims, key=lambda v: (not v.lost.is_contention, not v.thread.serves, -v.lost.best)
    )


def find_roles(ranks: list[RankSummary], outcome: Outcome, victims: list[Member]) -> list[Role]:
    """Puts the worst victim's first, and the others by the most that each lost, caused or held."""
    lived = (
        m for m in _members(ranks, outcome, "threads") if m.thread.life_ns or m.thread.is_victim
    )
    # The threads that train together count as one victim, under the name of one of them.
    worst_victims = {victim.key: victim for victim in reversed(victims)}
    roles = []
    for members in grouped(lived, lambda member: member.key):
        threads = [member.thread for member in members]
        total = summed(threads, "acquisitions", "waits", *_TIMES)
        total.name = common_name(thread.name for thread in threads)
        total.max_wait_ns = max(max(t.max_wait_ns, t.longest_kept_ns) for t in threads)
        worst = worst_victims.get(members[0].key) or max(members, key=lambda m: m.lost.best)
        most_queued = max(members, key=lambda member: member.thread.run_queue_ns)
        worker = common_name(member.worker for member in members)
        roles.append(Role(worker, members, total, worst, most_queued))

    def place(role: Role) -> tuple[bool, float]:
        lost_ns = role.worst.lost.best if role.total.is_victim else 0
        is_first = bool(victims) and role.worst is victims[0]
        return not is_first, -max(lost_ns, role.total.caused_ns, role.total.held_ns)

    return sorted(roles, key=place)
