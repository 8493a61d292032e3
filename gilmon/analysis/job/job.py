"""The whole job's results, from its ranks' summaries."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.job import experiments, stragglers, totals
from gilmon.analysis.job.clocks import align_clocks
from gilmon.analysis.job.culprits import Culprit, find_culprits
from gilmon.analysis.job.steps import Estimates, StepStatistics
from gilmon.analysis.job.thread_roles import Role, find_roles, find_victims
from gilmon.analysis.roles import role_key, thread_role
from gilmon.analysis.rows import grouped, summed
from gilmon.analysis.summary import Pool, RankSummary, Selection, TimeSpent
from gilmon.analysis.what_if import Limit, WhatIf

# A row with less of the wait, or of a thread's time, is not worth reading.
MINOR_SHARE = 0.01
_MAX_WORLD_SIZE = 1 << 20


@dataclass
class Finding:
    kind: str
    message: str
    # Findings are put in order by the time that they are about.
    cost_ns: float = 0
    # These rows have its figures.
    cites: tuple[Culprit | Role, ...] = ()


class Missing:
    """How much of a job its recording lacks. What is missing may have been anything."""

    def __init__(self, ranks: list[RankSummary], outside: Set[int | None]) -> None:
        size = min(max(rank.world_size or 0 for rank in ranks), _MAX_WORLD_SIZE)
        self.world_size = size
        self.ranks = set(range(size)) - {rank.rank for rank in ranks} - outside
        processes = [process for rank in ranks for process in rank.processes]
        self.gap_ns = max(process.unrecorded_ns for process in processes)
        self.gap_share = max(p.unrecorded_ns / (p.unrecorded_ns + p.counted_ns) for p in processes)
        # In this share of the time, sampling could not keep up.
        missed = min(max(rank.main.facts.missed_ns / rank.main.counted_ns for rank in ranks), 1)
        self.missed_share = missed if missed >= guess.NOTABLY_MISSED_SHARE else 0
        # Lost blocks and marks leave no gap, and neither did lost events before gilmon 0.4.
        has_dropped = any(p.facts.dropped_events and not p.facts.has_gaps for p in processes)
        # Starting and ending a trace both take the GIL, so one with no thread has lost all events.
        mains = (rank.main for rank in ranks)
        is_blank = any(
            not (p.threads or p.facts.is_attached or p.facts.gil_disabled) for p in mains
        )
        self.is_unbounded = has_dropped or is_blank or any(p.facts.is_partial for p in processes)
        self.share = 1 if self.is_unbounded else max(self.gap_share, self.missed_share)
        is_long = guess.is_contention(self.gap_share) or self.gap_ns >= guess.LONG_STALL_NS
        self.could_hide_contention = is_long or self.missed_share > 0 or self.is_unbounded
        self.could_hide_contention |= bool(self.ranks)


class Job:
    def __init__(self, ranks: list[RankSummary], outside: Set[int | None] = frozenset()) -> None:
        """`outside` are the ranks that have nothing in its window."""
        ranks = sorted(ranks, key=lambda rank: (rank.rank is None, rank.rank or 0, rank.main.start))
        self.ranks = ranks = stragglers.without_others_work(ranks)
        self.processes = [process for rank in ranks for process in rank.processes]
        self.is_distributed = len({rank.rank for rank in ranks}) > 1
        self.size = len({rank.rank for rank in ranks if rank.rank is not None})
        self.is_sampled = any(
            p.facts.is_sampled and (p.victims or not p.worker) for p in self.processes
        )
        self.counted_ns = float(np.median([rank.main.counted_ns for rank in ranks]))
        self.steps_of_all_ranks = sum(len(rank.steps.number) for rank in ranks)
        self.dropped_events = sum(process.facts.dropped_events for process in self.processes)
        self.missing = Missing(ranks, outside)
        self.is_dump = any(rank.main.facts.is_dump for rank in ranks)

        self.what_if = WhatIf(ranks)
        self.victims = find_victims(self.what_if)
        self.roles = find_roles(self.what_if, self.victims)
        self.culprits = find_culprits(self.what_if)
        self.experiments = experiments.of_the_job(ranks)
        for victim in self.victims[:1]:
            if victim.thread.steps:
                experiments.replace_estimates(self.experiments, victim, self.culprits)
        # The headline, the verdict and the gate are all about the first victim.
        self.is_contended = any(victim.is_contended for victim in self.victims[:1])
        self.lost_percent = 100 * sum(victim.share for victim in self.victims[:1])
        self.least_lost_percent = 100 * sum(victim.least_share for victim in self.victims[:1])
        # It would be this much if all that the recording lacks was lost too.
        self.most_lost_percent = self.lost_percent + (100 - self.lost_percent) * self.missing.share
        self.estimates = (
            Estimates(self.what_if, self.culprits, self.experiments)
            if self.steps_of_all_ranks
            else None
        )
        self.verdict = self._verdict()
        self.has_no_gil = self.verdict == "gil_disabled"

        threads = [t for process in self.processes for t in process.threads if t.is_victim]
        self.indirect_ns = sum(thread.indirect_ns for thread in threads)
        self.waited_ns = sum(thread.waited_ns for thread in threads)
        self.held_up_ns = sum(thread.held_up_ns for thread in threads)
        self.handoff_ns = max(self.waited_ns - sum(c.direct_ns for c in self.culprits), 0)
        self.wait_percent = 100 * self.share_of_lives(sum(v.thread.waited_ns for v in self.victims))
        self.time = summed([rank.time for rank in ranks], *TimeSpent.__struct_fields__)
        # The trainer would wait for its GPU for this share of its time if it never did for the GIL.
        self.device_share = self._device_share()
        self.is_device_bound = guess.is_device_bound(self.device_share, self.lost_percent / 100)
        self.steps = StepStatistics(ranks) if self.estimates else None
        self.stragglers = stragglers.find_stragglers(ranks, "pause" if self.has_no_gil else "gil")
        self.stalls = stragglers.stalls_among(self.stragglers)
        self.late_ending = stragglers.late_ending(ranks)
        self.clocks = align_clocks([(rank.main.facts.host, rank.all_syncs) for rank in ranks])
        self.places = totals.places(ranks)
        self.gpu = totals.gpu(ranks, self.culprits)
        self.ops = totals.ops(ranks)
        self.wait_sites = totals.wait_sites(ranks)
        starved = filter(None, (rank.starved for rank in ranks))
        self.most_starved = max(starved, key=lambda thread: thread.share, default=None)
        loops = [(rank.rank, loop) for rank in ranks for loop in rank.loops]
        self.loops = sorted(loops, key=lambda pair: (-pair[1].harm, not pair[1].serves))

        # Whoever loads the job fills these in. The window is in words, as in "Steps 100 to 119",
        # and the command gives its report but for the window.
        self.findings: list[Finding] = []
        self.selection = Selection()
        self.window = self.command = ""

    def _verdict(self) -> str:
        """Where an import turned the GIL on, it is not blamed for the pauses before."""
        facts = [rank.main.facts for rank in self.ranks]
        if all(f.never_had_a_gil for f in facts):
            return "gil_disabled"
        if self.is_contended:
            is_paused = all(f.gil_disabled for f in facts) and guess.is_most(self.paused_share, 1)
            return "gil_disabled" if is_paused else "contended"
        return "unknown" if self.missing.could_hide_contention else "not_contended"

    def _device_share(self) -> float:
        share = self.time.device / max(self.time.total, 1)
        if self.victims and self.limit == "device":
            share += max(self.victims[0].held_up_share - self.victims[0].share, 0)
        return min(share, 1)

    @cached_property
    def limit(self) -> Limit:
        """Tells what makes the first victim's loss smaller than its holdups, if anything does."""
        victim = self.victims[0]
        if victim.thread.steps and self.estimates:
            return self.what_if.without_anything.step.limit
        free_ns = victim.thread.held_up_ns - victim.lost.best
        return "device" if guess.is_most(victim.thread.hidden_ns, free_ns) else "tick"

    @cached_property
    def paused_share(self) -> float:
        paused_ns = sum(culprit.cost_ns for culprit in self.culprits if culprit.site.pause)
        return paused_ns / max(sum(culprit.cost_ns for culprit in self.culprits), 1)

    @property
    def is_incomplete(self) -> bool:
        return any(finding.kind in ("incomplete", "dropped_events") for finding in self.findings)

    @cached_property
    def pools(self) -> list[list[tuple[RankSummary, Pool]]]:
        """Lists each pool that did some work on each of its ranks, first where it did most."""
        pairs = [
            (r, pool)
            for r in self.ranks
            for pool in r.pools
            if pool.held_ns >= MINOR_SHARE * r.main.counted_ns
        ]
        pairs.sort(key=lambda pair: -pair[1].held_ns)
        return grouped(pairs, lambda pair: thread_role(pair[1].name))

    def roles_of(self, worker: str, thread: str) -> list[Role]:
        wanted = role_key(worker, thread)
        return [role for role in self.roles if role_key(role.worker, role.total.name) == wanted]

    def is_notable(self, culprit: Culprit) -> bool:
        return self.share_of_wait(culprit.cost_ns) >= MINOR_SHARE

    def share_of_wait(self, caused_ns: float) -> float:
        return caused_ns / max(self.held_up_ns, 1)

    def share_of_time(self, spent_ns: float) -> float:
        return min(spent_ns / self.counted_ns, 1)

    def share_of_lives(self, spent_ns: float) -> float:
        life_ns = sum(v.thread.life_ns for v in self.victims if not v.thread.is_stand_in)
        return min(spent_ns / max(life_ns, 1), 1)
