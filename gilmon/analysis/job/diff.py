"""What changed between two runs, per holder and per step."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.job import Job
from gilmon.analysis.roles import thread_role
from gilmon.analysis.rows import place_key
from gilmon.sites import entry_point

_WAYS_TO_MATCH = 5
# Two runs of one program differ by this many percent, however steady each is in itself.
_BETWEEN_RUNS = 2


class HolderChange(NamedTuple):
    # It is the later one, unless that has gone.
    culprit: Culprit
    before: Culprit | None
    after: Culprit | None
    # These are what it cost the job.
    before_ns: float
    after_ns: float


class Comparison:
    """Its pairs are of before and after. Their times are for each step if both runs have steps, and
    else for each second, so that runs of different length compare."""

    def __init__(self, before: Job, after: Job) -> None:
        self.jobs = jobs = before, after
        self.unit = "step" if before.steps and after.steps else "second"
        seconds = [sum(rank.main.counted_ns for rank in job.ranks) / 1e9 for job in jobs]
        units = [job.steps_of_all_ranks for job in jobs] if self.unit == "step" else seconds

        # Ranks that step together lose their time together, so that is not added up over them.
        together = [job.size if job.steps and job.size else 1 for job in jobs]
        self.counts = units

        def each(figures: Iterable[float]) -> list[float]:
            return [figure / count for figure, count in zip(figures, units, strict=True)]

        def each_lost(figures: Iterable[float]) -> list[float]:
            return each(ns * ranks for ns, ranks in zip(figures, together, strict=True))

        self.lost_ns = each_lost(job.what_if.without_anything.gain_ns for job in jobs)
        self.waited_ns = each(job.waited_ns for job in jobs)
        self.indirect_ns = each(job.indirect_ns for job in jobs)
        self.frozen_ns = each(sum(loop.frozen_ns for _, loop in job.loops) for job in jobs)
        self.holders = [
            HolderChange(culprit, *pair, *each_lost(c.cost_ns * c.worth if c else 0 for c in pair))
            for pair in _match(before.culprits, after.culprits)
            if (culprit := pair[1] or pair[0])
        ]
        self.holders.sort(key=lambda change: -abs(change.after_ns - change.before_ns))

        # These are in percent of the step, or without steps in points of the share that was lost.
        self.noise: float = _BETWEEN_RUNS
        if before.steps and before.estimates and after.steps and after.estimates:
            step_ns = max(before.estimates.step, 1)
            self.growth = 100 * (after.estimates.step / step_ns - 1)
            error_ns = 2 * math.hypot(before.steps.error_ns, after.steps.error_ns)
            self.noise = max(100 * error_ns / step_ns, _BETWEEN_RUNS)
        else:
            frozen = [ns / 1e7 for ns in self.frozen_ns]
            old, new = map(max, (job.lost_percent for job in jobs), frozen)
            self.growth = new - old

    @property
    def outcome(self) -> str:
        if abs(self.growth) <= self.noise:
            return "within_noise"
        return "worse" if self.growth > 0 else "better"

    @property
    def sure_growth(self) -> float:
        return self.growth if self.outcome == "worse" else 0


def _keys(culprit: Culprit) -> list[Hashable | None]:
    """Lists the ways to know a holder in the other run, surest first, or None where one fails."""
    site = culprit.site
    thread = thread_role(culprit.holder.thread)
    frame = site.own_frame
    if frame is None or (site.is_collector and not site.is_import):
        # A library may have moved to another folder.
        entry = None if site.is_collector else entry_point(site.stack)
        key = (thread, entry.file_name, entry.function) if entry else place_key(thread, site)
        return [key, None, None, None, None]
    function = thread, frame.file_name, frame.function
    inner = (site.stack[0].function, site.native_call) if site.cause != "python" else None
    return [
        (function, frame.source, inner) if frame.source else None,
        (function, frame.source) if frame.source else None,
        # The file was renamed, or the line moved to another function.
        (thread, frame.source, site.cause) if frame.source else None,
        # The line was edited, or its text is not in the trace.
        (function, site.cause, inner) if inner or not frame.source else None,
        (function, frame.line, site.cause),
    ]


def _unlikeness(pair: tuple[Culprit, Culprit]) -> float:
    shorter, longer = sorted(max(culprit.max_hold_ns, 1) for culprit in pair)
    return longer / shorter


def _match(
    before: list[Culprit], after: list[Culprit]
) -> list[tuple[Culprit | None, Culprit | None]]:
    pairs: list[tuple[Culprit | None, Culprit | None]] = []
    for level in range(_WAYS_TO_MATCH):
        waiting: dict[Hashable, list[Culprit]] = {}
        for culprit in after:
            waiting.setdefault(_keys(culprit)[level], []).append(culprit)
        waiting.pop(None, None)
        # Lines of the same text are told apart by how long their holds are.
        candidates = [(old, new) for old in before for new in waiting.get(_keys(old)[level], [])]
        matched: set[int] = set()
        for old, new in sorted(candidates, key=_unlikeness):
            if matched.isdisjoint((id(old), id(new))):
                matched.update((id(old), id(new)))
                pairs.append((old, new))
        before, after = ([c for c in side if id(c) not in matched] for side in (before, after))
    return pairs + [(old, None) for old in before] + [(None, new) for new in after]
