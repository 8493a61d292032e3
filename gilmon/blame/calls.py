"""Keeps the exact calls that `calls=True` records, and derives sites from them."""

import functools
from dataclasses import replace

import numpy as np
from msgspec import structs

from gilmon.blame.stacks import Stacks
from gilmon.intervals import longest, run_starts
from gilmon.model import GRID_NS, Calls
from gilmon.sites import Cause, NativeFrame, Site
from gilmon.spool import notes
from gilmon.spool.layout import Mark
from gilmon.spool.reader import Marks

# Blame uses every call, but the trace shows only this many of the longest.
CALL_BUDGET = 300_000
_FIRST_STAND_IN = 1 << 32  # A mark's value has 32 bits.


class CallLog:
    """Pairs the marks of calls. In its tables, threads are ids and names are nodes of the tree."""

    def __init__(self, start: int) -> None:
        self._start = start
        self._latest = self._entered = Marks.empty()
        self._last_times: dict[int, int] = {}
        self._kept: list[Calls] = []
        # This has an entry for each stretch that was used before its end was seen. The entry is 0
        # until the end is seen, and then the stretch's node.
        self._confirmed: list[int] = []
        self._unconfirmed: dict[int, int] = {}  # This maps a thread id to an index into that list.

    def add(self, marks: Marks) -> Calls:
        """Returns the call that was innermost in each stretch that these marks end."""
        marks = marks.of_kind(Mark.CALL_ENTER, Mark.CALL_LEAVE, Mark.CALLS_LOST)
        if len(marks):
            self._keep_calls(_by_thread(marks))
        marks = _by_thread(Marks.join([self._latest, marks]))
        is_latest = np.roll(run_starts(marks.tid), -1)
        self._latest = marks[is_latest]
        spans = Calls(marks.tid, marks.time, np.roll(marks.time, -1), marks.value)
        # A stretch counts only if its end was seen: the hook may have been replaced meanwhile.
        counts = ~is_latest & (marks.value != 0) & (np.roll(marks.kind, -1) != Mark.CALLS_LOST)
        for row in np.flatnonzero(run_starts(marks.tid) & ~is_latest).tolist():
            if (index := self._unconfirmed.pop(int(marks.tid[row]), None)) is not None:
                self._confirmed[index] = int(marks.value[row] * counts[row])
        return spans[counts]

    def still_open(self, until: int) -> Calls:
        """Returns the open calls with stand-ins for their nodes, which `node` resolves."""
        latest = self._latest[self._latest.value != 0]
        for tid in latest.tid.tolist():
            if self._unconfirmed.setdefault(tid, len(self._confirmed)) == len(self._confirmed):
                self._confirmed.append(0)
        stand_ins = [_FIRST_STAND_IN + self._unconfirmed[tid] for tid in latest.tid.tolist()]
        return Calls.of(latest.tid, latest.time, until, stand_ins)

    def node(self, number: int) -> int:
        return number if number < _FIRST_STAND_IN else self._confirmed[number - _FIRST_STAND_IN]

    def _keep_calls(self, marks: Marks) -> None:
        # Nested calls must not share an instant, or rounding could make them overlap.
        ramp = np.arange(1, len(marks) + 1) * GRID_NS
        time = marks.time.copy()
        firsts = np.flatnonzero(run_starts(marks.tid)).tolist()
        for first, last in zip(firsts, [*firsts[1:], len(marks)], strict=True):
            tid = int(marks.tid[first])
            own = ramp[: last - first]
            earliest = np.maximum(time[first:last] - own, self._last_times.get(tid, 0))
            time[first:last] = np.maximum.accumulate(earliest) + own
            self._last_times[tid] = int(time[last - 1])
        marks = _by_thread(Marks.join([self._entered, replace(marks, time=time)]))

        enters = marks.kind == Mark.CALL_ENTER
        opens = run_starts(marks.tid)
        unbroken = np.cumsum((marks.kind == Mark.CALLS_LOST) | opens)
        depth = np.cumsum(np.where(enters, 1, -1)) + ~enters
        order = np.lexsort((depth, unbroken))
        first_marks, second_marks = order[:-1], order[1:]
        paired = enters[first_marks] & ~enters[second_marks]
        for key in (depth, unbroken):
            paired &= key[first_marks] == key[second_marks]
        entry, leave = first_marks[paired], second_marks[paired]
        enters[entry] = False
        self._entered = marks[enters & np.isin(unbroken, unbroken[np.roll(opens, -1)])]

        calls = Calls(marks.tid[entry], marks.time[entry], marks.time[leave], marks.value[entry])
        self._kept.append(calls[calls.start >= self._start])
        if sum(map(len, self._kept)) > 2 * CALL_BUDGET:
            self._kept = [self.longest_calls()]

    def longest_calls(self) -> Calls:
        calls = Calls.join(self._kept)
        return calls[longest(calls, CALL_BUDGET)]


def _by_thread(marks: Marks) -> Marks:
    return marks[np.argsort(marks.tid, kind="stable")]


class CallTree:
    def __init__(self, spool_notes: notes.Notes, stacks: Stacks, log: CallLog) -> None:
        self._nodes = {call.id: call for call in spool_notes.of(notes.Call)}
        self._callers = {call.parent for call in self._nodes.values()}
        self._stacks = stacks
        self._log = log
        self._site = functools.cache(self._make_site)

    def refined(self, sampled: Site, node: int) -> Site:
        """Returns the site of the exact call, with whatever the samples add to it."""
        exact = self._site(self._log.node(node))
        if not exact.stack:
            return sampled
        if sampled.stack:
            seen = sampled.stack[0]
            known = exact.stack[0]
            # In a C call the line is known, and a sample adds the native stack. In a Python
            # function only a sample can tell the line.
            if exact.native and seen == known and sampled.cause != "python":
                if sampled.native and sampled.native[-1].is_named:
                    return sampled
                return structs.replace(sampled, native=sampled.native + exact.native)
            if not exact.native and (seen.file, seen.function) == (known.file, known.function):
                return sampled
        return exact

    def _make_site(self, node_id: int) -> Site:
        node = self._nodes.get(node_id)
        if node is None:
            return Site()
        native = () if node.file is not None else (NativeFrame(node.function, ""),)
        # A C function that calls back into Python, as sum() does for a generator, lets the GIL be
        # taken.
        cause: Cause = "native" if native and node_id not in self._callers else "python"
        places = []
        line = node.first_line
        while node is not None:
            if node.file is not None:
                places.append((node.file, line, node.function))
            line = node.line
            node = self._nodes.get(node.parent) if node.parent < node.id else None
        return Site(self._stacks.frames(places), native, cause)

    def named(self, calls: Calls) -> tuple[Calls, list[str]]:
        """Returns the calls with indexes into a list of names in place of nodes, and that list."""
        calls = calls[np.isin(calls.name, list(self._nodes))].by_start()
        used, indexes = np.unique(calls.name, return_inverse=True)
        return replace(calls, name=indexes), [_name(self._nodes[node]) for node in used.tolist()]


def _name(node: notes.Call) -> str:
    if node.file is None:
        return node.function
    return f"{node.function} ({node.file.rpartition('/')[2]}:{node.first_line})"
