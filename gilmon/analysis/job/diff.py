"""What changed between two runs, per holder and per step."""

from collections.abc import Hashable
from dataclasses import dataclass

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.results import Job
from gilmon.analysis.roles import thread_role
from gilmon.analysis.rows import place_key
from gilmon.sites import entry_point

_WAYS_TO_MATCH = 5


@dataclass
class HolderChange:
    before: Culprit | None
    after: Culprit | None
    # Wait of both kinds caused for each unit of the comparison.
    before_ns: float
    after_ns: float

    @property
    def culprit(self) -> Culprit:
        culprit = self.after or self.before
        assert culprit is not None
        return culprit


@dataclass
class Comparison:
    before: Job
    after: Job
    # "step" if both runs have steps, else "second". Runs of different length compare in it.
    unit: str
    # Of both kinds.
    before_wait_ns: float
    after_wait_ns: float
    # The indirect part of the two.
    indirect_ns: tuple[float, float]
    # Largest change first.
    holders: list[HolderChange]
    # For each unit too: how long the event loops were frozen.
    frozen_ns: tuple[float, float]


def compare(before: Job, after: Job) -> Comparison:
    by_step = before.steps is not None and after.steps is not None
    before_units, after_units = _units(before, by_step), _units(after, by_step)
    changes = [
        HolderChange(
            old,
            new,
            old.cost_ns / before_units if old else 0,
            new.cost_ns / after_units if new else 0,
        )
        for old, new in _match(before.culprits, after.culprits)
    ]
    changes.sort(key=lambda change: -abs(change.after_ns - change.before_ns))
    waits = before.lost_ns / before_units, after.lost_ns / after_units
    indirect = before.indirect_ns / before_units, after.indirect_ns / after_units
    frozen = _frozen_ns(before) / before_units, _frozen_ns(after) / after_units
    return Comparison(
        before, after, "step" if by_step else "second", *waits, indirect, changes, frozen
    )


def _frozen_ns(job: Job) -> float:
    return sum(loop.frozen_ns for _, loop in job.loops)


def _units(job: Job, by_step: bool) -> float:
    if by_step:
        return job.steps_of_all_ranks
    return sum(rank.main.counted_ns for rank in job.ranks) / 1e9


def _keys(culprit: Culprit) -> list[Hashable | None]:
    """Ways to recognise a holder in the other run, surest first. None where one does not apply."""
    site, thread = culprit.site, thread_role(culprit.holder.thread)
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
