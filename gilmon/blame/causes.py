"""Decides what the holder was doing.

That takes all the samples at an instruction, and names that the spool gets only later. So blame
first goes to numbered clues, and a clue becomes a site when a result is asked for.
"""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gilmon.blame.calls import CallTree
from gilmon.blame.evidence import in_a_collection, movement_of, site_of
from gilmon.blame.stacks import Stacks
from gilmon.intervals import FOREVER, Numbering, group, sum_by
from gilmon.model import Ints
from gilmon.sites import NativeFrame, Role, Site
from gilmon.spool import layout, notes
from gilmon.spool.reader import Samples

_DRIVER_SHARE = 0.05
_FORK = NativeFrame("fork", "libc.so.6")
# A native stack taken on the CPU comes only at the kernel's tick, and a blocked holder's cannot
# always be read. So one kind of sample lends its stack to another at the same instruction.
_DONOR_KINDS = {layout.RUNNING: layout.CPU_STACK, layout.BLOCKED: layout.BLOCKED}


class _Clue(NamedTuple):
    # From a sample: its (thread id, Python stack, instruction), its kind and its native stack.
    place: tuple[int, int, int] | None = None
    kind: int = layout.RUNNING
    native: int = 0
    signs: int = 0
    # Exact evidence. Each overrules what stands before it.
    call: int | None = None
    fork: int | None = None
    generation: int | None = None
    role: Role | None = None


@dataclass
class _Place:
    """What all the samples at one instruction add up to."""

    followed: float = 0
    stayed: float = 0
    # By kind of sample, how often each native stack was seen.
    natives: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def movement(self) -> int:
        return movement_of(self.followed, self.stayed)


class Clues:
    """Clue 0 is no evidence at all. It grows with the program's distinct stacks, not with time."""

    def __init__(self) -> None:
        self._clues = [_Clue()]
        self._numbers = Numbering(_Clue())
        self._places: dict[tuple[int, int, int], _Place] = defaultdict(_Place)

    def copy(self) -> "Clues":
        """It numbers clues as this one does, and counts its samples apart."""
        other = copy.copy(self)
        other._places = copy.deepcopy(self._places)
        return other

    def _number(self, clue: _Clue) -> int:
        if (number := self._numbers.number(clue)) == len(self._clues):
            self._clues.append(clue)
        return number

    def adding(self, name: str) -> Callable[[int, int], int]:
        """Makes of a clue and a fact the clue that has the fact in this field."""
        return lambda clue, fact: self._number(self._clues[clue]._replace(**{name: fact}))  # type: ignore[arg-type]

    def in_role(self, clue: int, role: Role) -> int:
        return self._number(self._clues[clue]._replace(role=role))

    def stack_of(self, clue: int) -> int:
        """For the collector's own work, any line is as good as another."""
        found = self._clues[clue]
        return -1 if found.generation is not None else found.place[1] if found.place else 0

    def of_samples(self, samples: Samples, hold: Ints) -> Ints:
        """Returns the clue of each sample. They are in order of time, and `hold` numbers their
        holds."""
        kind = samples.kind
        # Only an outer part of a moving thread's stack may be known, and that stands still.
        instruction = np.where(samples.signs & layout.MOVING, -1, samples.instruction)
        first, place = group(samples.tid, samples.stack, instruction)
        keys = list(_rows(samples.tid[first], samples.stack[first], instruction[first]))
        self._tally([self._places[key] for key in keys], place, samples, hold)

        native = np.where(kind == layout.BLOCKED, samples.native, 0)
        for receiver_kind, donor_kind in _DONOR_KINDS.items():
            donors = np.flatnonzero((kind == donor_kind) & (samples.native != 0))
            receivers = np.flatnonzero((kind == receiver_kind) & (native == 0))
            nearest = _nearest_donors(place, samples.time, hold, donors, receivers)
            native[receivers] = np.append(samples.native, 0)[nearest]
        first, same = group(place, kind, native, signs := samples.signs & ~layout.PREEMPTED)
        rows = np.stack((place, kind, native, signs), axis=1)[first].tolist()
        return np.array([self._number(_Clue(keys[p], *rest)) for p, *rest in rows], np.int64)[same]

    @staticmethod
    def _tally(places: list[_Place], place: Ints, samples: Samples, hold: Ints) -> None:
        python = samples.kind != layout.CPU_STACK
        at = place[python]
        followed = hold[python][:-1] == hold[python][1:]
        followed &= samples.signs[python][1:] & layout.PREEMPTED == 0
        pairs = sum_by(at[:-1], followed, len(places)).tolist()
        stays = sum_by(at[:-1], followed & (at[:-1] == at[1:]), len(places)).tolist()
        for tally, pair_count, stay_count in zip(places, pairs, stays, strict=True):
            tally.followed += pair_count
            tally.stayed += stay_count
        seen = samples.kind != layout.RUNNING
        for (index, kind, native), count in Counter(
            _rows(place[seen], samples.kind[seen], samples.native[seen])
        ).items():
            places[index].natives[kind][native] += count

    def site(
        self, number: int, stacks: Stacks, calls: CallTree, forks: Sequence[notes.Fork]
    ) -> Site:
        clue = self._clues[number]
        site = self._sampled_site(clue, stacks)
        if clue.call is not None:
            site = calls.refined(site, clue.call)
        if clue.fork is not None:
            # A fork's span includes other fork handlers, which keep what was sampled in them.
            stack = stacks.frames(forks[clue.fork].stack)
            site = Site(stack, (_FORK,), "native", "clone") if site.stack in ((), stack) else site
        if clue.generation is not None:
            site = in_a_collection(site, clue.signs, clue.generation)
        return replace(site, pause=clue.role) if clue.role else site

    def _sampled_site(self, clue: _Clue, stacks: Stacks) -> Site:
        if clue.place is None:
            return Site()
        place = self._places[clue.place]
        stack = stacks.python(clue.place[1])
        # Its own batch may have had no stack to lend.
        lent = (n for n, _ in place.natives[_DONOR_KINDS[clue.kind]].most_common(2) if n)
        evidence = stacks.native(clue.native or next(lent, 0))
        instruction = functools.partial(stacks.instruction, *clue.place[1:])
        on_cpu = place.natives[layout.CPU_STACK]
        is_driven = functools.partial(_drives, evidence.with_callers[-1:], on_cpu, stacks)
        return site_of(
            stack, evidence, clue.kind, clue.signs, place.movement, instruction, is_driven
        )


def _rows(first: Ints, second: Ints, third: Ints) -> "zip[tuple[int, int, int]]":
    return zip(first.tolist(), second.tolist(), third.tolist(), strict=True)


def _drives(entry: tuple[NativeFrame, ...], on_cpu: Counter[int], stacks: Stacks) -> bool:
    """Tells whether this function of the interpreter's does real work of its own among these
    stacks.

    `sorted` calls an extension's comparison a million times, and it is `sorted` that keeps the
    GIL. `next` only leads to the extension, and is hardly ever caught outside it.
    """
    seen = ((stacks.native(native), count) for native, count in on_cpu.items())
    outside = sum(n for s, n in seen if not s.leaves_interpreter and s.frames[-1:] == entry != ())
    return outside >= max(_DRIVER_SHARE * on_cpu.total(), 2)


def _nearest_donors(place: Ints, time: Ints, hold: Ints, donors: Ints, receivers: Ints) -> Ints:
    """Returns for each receiver the best donor at the same place, or -1.

    The next one in the same hold is best, because a timer that expires during a long system
    call is delivered on its return. Otherwise the nearest in time is taken.
    """
    if not len(donors):
        return np.full(len(receivers), -1)
    order = place * len(place) + np.arange(len(place))
    donors = donors[np.argsort(order[donors])]
    position = np.searchsorted(order[donors], order[receivers])
    after = donors[np.minimum(position, len(donors) - 1)]
    before = donors[np.maximum(position - 1, 0)]

    def distance(rows: Ints, in_same_hold: int) -> Ints:
        apart = np.where(
            hold[rows] == hold[receivers], in_same_hold, abs(time[rows] - time[receivers])
        )
        return np.where(place[rows] == place[receivers], apart, FOREVER)

    to_after = distance(after, -2)
    to_before = distance(before, -1)
    best = np.where(to_after <= to_before, after, before)
    return np.where(np.minimum(to_after, to_before) < FOREVER, best, -1)
