"""Decides what the holder was doing in each sample."""

from collections import Counter

import numpy as np

from gilmon.blame.stacks import NativeStack, SiteTable, Stacks
from gilmon.intervals import FOREVER, group, sum_by
from gilmon.model import Cause, Ints, NativeFrame, Site
from gilmon.spool import layout
from gilmon.spool.reader import Records

# An instruction is one long call if at least this share of the samples that follow one of its
# own, in the same hold, are still on it. Bytecode in a loop has moved on by then.
_STUCK_SHARE = 0.7
_DRIVER_SHARE = 0.05


def sample_sites(
    samples: Records, time: Ints, hold: Ints, stacks: Stacks, table: SiteTable
) -> Ints:
    """The site of each of one thread's samples, which are in order of time.

    A native stack taken on the CPU comes only at the kernel's tick, so it also speaks for the
    samples around it that are on the same instruction.
    """
    kind = samples["kind"]
    _, place = group(samples["stack"].astype(np.int64), samples["instruction"].astype(np.int64))
    native = np.where(kind == layout.BLOCKED, samples["native"], 0)
    for donor_kind, receiver_kind in ((layout.CPU_STACK, layout.RUNNING), (layout.BLOCKED,) * 2):
        donors = np.flatnonzero((kind == donor_kind) & (samples["native"] != 0))
        receivers = np.flatnonzero((kind == receiver_kind) & (native == 0))
        nearest = _nearest_donors(place, time, hold, donors, receivers)
        native[receivers] = np.append(samples["native"], 0)[nearest]

    on_cpu = kind == layout.CPU_STACK
    movement = _movement(place[~on_cpu], hold[~on_cpu], len(place))
    first, combination = group(place, native.astype(np.int64), kind.astype(np.int64))
    drivers = _drivers(place[on_cpu], samples[on_cpu], stacks)
    numbers = []
    for row in first.tolist():
        stack, evidence = stacks.python(int(samples["stack"][row])), stacks.native(int(native[row]))
        cause = _cause(evidence, kind[row] == layout.BLOCKED, int(movement[place[row]]))
        if cause == "python":
            numbers.append(table.number(Site(stack, cause=cause) if stack else Site()))
        else:
            driven = (int(place[row]), evidence.with_callers[-1:]) in drivers
            frames = evidence.with_callers if driven else evidence.frames
            numbers.append(table.number(Site(stack, frames, cause, evidence.syscall)))
    return np.array(numbers, np.int64)[combination]


def _drivers(
    place: Ints, samples: Records, stacks: Stacks
) -> set[tuple[int, tuple[NativeFrame, ...]]]:
    """The interpreter's functions that do real work of their own at a place, each with that place.

    `sorted` calls an extension's comparison a million times, and it is `sorted` that keeps the
    GIL. `next` only leads to the extension, and is hardly ever caught outside it.
    """
    totals = np.bincount(place)
    outside: Counter[tuple[int, tuple[NativeFrame, ...]]] = Counter()
    for at, native in zip(place.tolist(), samples["native"].tolist(), strict=True):
        evidence = stacks.native(native)
        if evidence.frames and not evidence.leaves_interpreter:
            outside[at, evidence.frames[-1:]] += 1
    return {key for key, n in outside.items() if n >= max(_DRIVER_SHARE * totals[key[0]], 2)}


_MOVES, _UNTESTED, _STUCK = range(3)


def _movement(place: Ints, hold: Ints, size: int) -> Ints:
    followed = hold[:-1] == hold[1:]
    pairs = sum_by(place[:-1], followed.astype(np.int64), size)
    stayed = sum_by(place[:-1], (followed & (place[:-1] == place[1:])).astype(np.int64), size)
    return np.select([pairs == 0, stayed >= _STUCK_SHARE * pairs], [_UNTESTED, _STUCK], _MOVES)


def _cause(evidence: NativeStack, blocked: bool, movement: int) -> Cause:
    in_native_code = (
        movement == _STUCK
        or evidence.leaves_interpreter
        or evidence.syscall is not None
        or (movement == _UNTESTED and bool(evidence.frames))
    )
    if evidence.frees and (blocked or in_native_code):
        return "dealloc"
    if blocked:
        return "blocked"
    return "native" if in_native_code else "python"


def _nearest_donors(place: Ints, time: Ints, hold: Ints, donors: Ints, receivers: Ints) -> Ints:
    """For each receiver the best donor at the same place, or -1.

    The next one in the same hold is best, because a timer that expires during a long system
    call is delivered on its return. Otherwise the nearest in time is taken.
    """
    if not len(donors):
        return np.full(len(receivers), -1)
    order = place * len(place) + np.arange(len(place))
    donors = donors[np.argsort(order[donors])]
    position = np.searchsorted(order[donors], order[receivers])
    after, before = (
        donors[np.minimum(position, len(donors) - 1)],
        donors[np.maximum(position - 1, 0)],
    )

    def distance(rows: Ints, in_same_hold: int) -> Ints:
        apart = np.where(
            hold[rows] == hold[receivers], in_same_hold, abs(time[rows] - time[receivers])
        )
        return np.where(place[rows] == place[receivers], apart, FOREVER)

    to_after, to_before = distance(after, -2), distance(before, -1)
    best = np.where(to_after <= to_before, after, before)
    return np.where(np.minimum(to_after, to_before) < FOREVER, best, -1)
