"""The job's threads by role. The same thread of every rank, or of every worker, is one role."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import RankSummary, ThreadSummary

_SUMMED = (
    "life_ns",
    "held_ns",
    "waited_ns",
    "acquisitions",
    "waits",
    "cpu_ns",
    "run_queue_ns",
    "caused_ns",
)


@dataclass
class Member:
    rank: int | None
    # The name of its process, if that is a worker.
    worker: str
    thread: ThreadSummary

    @property
    def key(self) -> Hashable:
        return role_key(self.worker, self.thread.name), self.thread.is_victim

    @property
    def share(self) -> float:
        return self.thread.lost_ns / max(self.thread.life_ns, 1)

    @property
    def hand_off_share(self) -> float:
        return self.share - self.thread.kept_ns / max(self.thread.life_ns, 1)

    @property
    def queued_share(self) -> float:
        return min(self.thread.run_queue_ns / max(self.thread.life_ns, 1), 1)


@dataclass(eq=False)
class Role:
    worker: str
    members: list[Member]
    total: ThreadSummary
    # The members that lost the most to the GIL, and to the run queue.
    worst: Member
    most_queued: Member


def role_key(worker: str, thread: str) -> Hashable:
    return thread_role(worker), thread_role(thread)


def find_victims(ranks: list[RankSummary]) -> list[Member]:
    """The one that lost most first, but an event loop before the threads that work for it."""
    victims = [Member(r.rank, p.worker, t) for r in ranks for p in r.processes for t in p.victims]
    return sorted(
        victims, key=lambda v: (not v.thread.is_contended, not v.thread.serves, -v.thread.lost_ns)
    )


def find_roles(ranks: list[RankSummary], victims: list[Member]) -> list[Role]:
    """The worst victim's first, and then by the most that each lost, caused or held."""
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    for rank in ranks:
        for process in rank.processes:
            for member in (Member(rank.rank, process.worker, t) for t in process.threads):
                if member.thread.life_ns or member.thread.is_victim:
                    groups[member.key].append(member)
    # The threads that train together count as one victim, under the name of one of them.
    worst_victims = {victim.key: victim for victim in reversed(victims)}
    roles = []
    for key, members in groups.items():
        threads = [member.thread for member in members]
        worst = worst_victims.get(key) or max(members, key=lambda member: member.thread.lost_ns)
        total = replace(
            threads[0],
            name=common_name(thread.name for thread in threads),
            max_wait_ns=max(max(t.max_wait_ns, t.longest_indirect_ns) for t in threads),
            **{name: sum(getattr(thread, name) for thread in threads) for name in _SUMMED},
        )
        most_queued = max(members, key=lambda member: member.thread.run_queue_ns)
        roles.append(
            Role(common_name(m.worker for m in members), members, total, worst, most_queued)
        )

    def place(role: Role) -> tuple[bool, int]:
        total, lost_ns = role.total, role.worst.thread.lost_ns * role.total.is_victim
        is_first = bool(victims) and role.worst is victims[0]
        return not is_first, -max(lost_ns, total.caused_ns, total.held_ns)

    return sorted(roles, key=place)
