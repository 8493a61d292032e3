"""The job's threads by role. The same thread of every rank, or of every worker, is one role."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import common_name, role_key, thread_role
from gilmon.analysis.rows import grouped, summed
from gilmon.analysis.summary import ProcessSummary, ThreadSummary
from gilmon.analysis.what_if import Spared, WhatIf

_TIMES = ("life_ns", "held_ns", "waited_ns", "cpu_ns", "run_queue_ns", "caused_ns")


@dataclass(slots=True)
class Member:
    rank: int | None
    process: ProcessSummary
    thread: ThreadSummary
    # It would be spared this if nobody waited.
    lost: Spared
    # Its loss is a share of this time, which is its life. If its whole role was brief, the share is
    # that role's loss over the whole run.
    span_ns: int
    is_brief: bool
    is_contended: bool

    @property
    def worker(self) -> str:
        return self.process.worker

    @property
    def key(self) -> Hashable:
        return role_key(self.worker, self.thread.name), self.thread.is_victim

    @property
    def share(self) -> float:
        return self.share_of(self.lost.best)

    @property
    def least_share(self) -> float:
        return self.share_of(self.lost.cautious)

    @property
    def hand_off_share(self) -> float:
        return self.share_of(self.lost.best - self.lost.kept)

    @property
    def held_up_share(self) -> float:
        return self.share_of(self.thread.held_up_ns)

    @property
    def queued_ns(self) -> int:
        return max(self.thread.run_queue_ns - self.thread.behind_ns, 0)

    @property
    def queued_share(self) -> float:
        return min(self.queued_ns / max(self.thread.life_ns, 1), 1)

    def share_of(self, time_ns: float) -> float:
        return min(time_ns / max(self.span_ns, 1), 1)


@dataclass(eq=False)
class Role:
    worker: str
    members: list[Member]
    total: ThreadSummary
    # These lost the most to the GIL, and to the run queue.
    worst: Member
    most_queued: Member


def _members(what_if: WhatIf, rows: str) -> Iterator[Member]:
    for index, rank in enumerate(what_if.ranks):
        profiling_ns = sum(rank.steps.profiling)
        for process in rank.processes:
            lives: Counter[str] = Counter()
            held_up: Counter[str] = Counter()
            for thread in process.threads:
                lives[thread_role(thread.name)] += thread.life_ns
                held_up[thread_role(thread.name)] += thread.held_up_ns
            for thread in getattr(process, rows):
                lost = what_if.without_anything.spared(index, thread)
                span_ns = thread.life_ns - thread.steps * profiling_ns
                role = thread_role(thread.name)
                is_brief = lives[role] < guess.BRIEF_ROLE_SHARE * process.counted_ns
                if is_brief:
                    part = min(thread.held_up_ns / max(held_up[role], 1), 1)
                    span_ns = round(process.counted_ns * part)
                noise = what_if.steps.noise_share if thread.steps and rank.steps.number else 0
                # A monitor's dump is made for one stall, however much calm time it has before that.
                is_stall = min(thread.longest_kept_ns, lost.kept) >= guess.LONG_STALL_NS
                is_contended = guess.is_contention(lost.kept / max(span_ns, 1), noise)
                is_contended |= is_stall and process.facts.is_dump
                yield Member(rank.rank, process, thread, lost, span_ns, is_brief, is_contended)


def find_victims(what_if: WhatIf) -> list[Member]:
    """Puts the one that lost most first, but an event loop before the threads that work for it.
    Ranks that step together lose alike, and go by how long each was held up itself."""

    def place(victim: Member) -> tuple[bool, bool, float, float]:
        own_ns = victim.thread.held_up_ns
        lost_ns = own_ns if victim.thread.steps else victim.lost.best
        return not victim.is_contended, not victim.thread.serves, -lost_ns, -own_ns

    return sorted(_members(what_if, "victims"), key=place)


def find_roles(what_if: WhatIf, victims: list[Member]) -> list[Role]:
    """Puts the worst victim's first, and the others by the most that each lost, caused or held."""
    lived = (m for m in _members(what_if, "threads") if m.thread.life_ns or m.thread.is_victim)
    # The threads that train together count as one victim, under the name of one of them.
    worst_victims = {victim.key: victim for victim in reversed(victims)}
    roles = []
    for members in grouped(lived, lambda member: member.key):
        threads = [member.thread for member in members]
        total = summed(threads, "acquisitions", "waits", *_TIMES)
        total.name = common_name(thread.name for thread in threads)
        total.max_wait_ns = max(max(t.max_wait_ns, t.longest_kept_ns) for t in threads)
        worst = worst_victims.get(members[0].key) or max(members, key=lambda m: m.lost.best)
        most_queued = max(members, key=lambda member: member.queued_ns)
        worker = common_name(member.worker for member in members)
        roles.append(Role(worker, members, total, worst, most_queued))

    def place(role: Role) -> tuple[bool, float]:
        lost_ns = role.worst.lost.best if role.total.is_victim else 0
        is_first = bool(victims) and role.worst is victims[0]
        return not is_first, -max(lost_ns, role.total.caused_ns, role.total.held_ns)

    return sorted(roles, key=place)
