"""The exact calls that `calls=True` records, and the blame that follows from them."""

import functools

import numpy as np
from msgspec.structs import replace

from gilmon.blame.attribution import overlay
from gilmon.blame.marks import Marks
from gilmon.blame.stacks import SiteTable, Stacks
from gilmon.model import GRID_NS, Cause, NativeFrame, Site, Spans
from gilmon.spool import notes
from gilmon.spool.layout import Mark

# Blame uses every call. The trace shows the longest so many.
CALL_BUDGET = 300_000


class Calls:
    def __init__(self, marks: Marks, spool_notes: notes.Notes, stacks: Stacks) -> None:
        self._marks = marks.of_kind(Mark.CALL_ENTER, Mark.CALL_LEAVE, Mark.CALLS_LOST)
        self._nodes = {call.id: call for call in spool_notes.of(notes.Call)}
        self._callers = {call.parent for call in self._nodes.values()}
        self._stacks = stacks
        self._site = functools.cache(self._make_site)

    def refine(self, blame: Spans, tid: int, table: SiteTable) -> Spans:
        """Puts the calls of thread `tid` over what the samples said."""
        marks = self._marks[self._marks.tid == tid]
        # A stretch counts only if its end was seen: the hook may have been replaced meanwhile.
        innermost = Spans.of(0, marks.time[:-1], marks.time[1:], marks.value[:-1])
        innermost = innermost[(innermost.label != 0) & (marks.kind[1:] != Mark.CALLS_LOST)]

        def combine(sampled_number: int, node: int) -> int:
            sampled, exact = table.sites[sampled_number], self._site(node)
            if not exact.stack:
                return sampled_number
            if sampled.stack:
                seen, known = sampled.stack[0], exact.stack[0]
                # In a C call the line is known, and a sample adds the native stack. In a Python
                # function only a sample can tell the line.
                if exact.native and seen == known and sampled.cause != "python":
                    if sampled.native and sampled.native[-1].is_named:
                        return sampled_number
                    return table.number(replace(sampled, native=sampled.native + exact.native))
                if not exact.native and (seen.file, seen.function) == (known.file, known.function):
                    return sampled_number
            return table.number(exact)

        return overlay(blame, innermost, combine)

    def _make_site(self, node_id: int) -> Site:
        node = self._nodes.get(node_id)
        if node is None:
            return Site()
        native = () if node.file is not None else (NativeFrame(node.function, ""),)
        # One that calls back into Python, as sum() does for a generator, lets the GIL be taken.
        cause: Cause = "native" if native and node_id not in self._callers else "python"
        places, line = [], node.first_line
        while node is not None:
            if node.file is not None:
                places.append((node.file, line, node.function))
            line = node.line
            node = self._nodes.get(node.parent) if node.parent < node.id else None
        return Site(self._stacks.frames(places), native, cause)

    def slices(self, start: int, end: int) -> tuple[Spans, list[str]]:
        """The calls that began and ended in this time, with thread ids, and their names."""
        marks = self._marks[np.argsort(self._marks.tid, kind="stable")]
        enters = marks.kind == Mark.CALL_ENTER
        unbroken = np.cumsum((marks.kind == Mark.CALLS_LOST) | (np.diff(marks.tid, prepend=0) != 0))
        depth = np.cumsum(np.where(enters, 1, -1)) + ~enters
        # Nested calls must not share an instant, or rounding could make them overlap.
        ramp = np.arange(len(depth)) * GRID_NS
        time = marks.time.copy()
        for tid in np.unique(marks.tid):
            own = marks.tid == tid
            time[own] = np.maximum.accumulate(time[own] - ramp[own]) + ramp[own]
        order = np.lexsort((depth, unbroken))
        first, second = order[:-1], order[1:]
        paired = enters[first] & ~enters[second] & (depth[first] == depth[second])
        paired &= unbroken[first] == unbroken[second]
        first, second = first[paired], second[paired]
        calls = Spans.of(marks.tid[first], time[first], time[second], marks.value[first])
        calls = calls[
            (calls.start >= start) & (calls.end <= end) & np.isin(calls.label, list(self._nodes))
        ]
        calls = calls[np.argsort(-calls.duration, kind="stable")[:CALL_BUDGET]].by_start()
        used, labels = np.unique(calls.label, return_inverse=True)
        names = [self._name(self._nodes[node]) for node in used.tolist()]
        return Spans.of(calls.thread, calls.start, calls.end, labels), names

    @staticmethod
    def _name(node: notes.Call) -> str:
        if node.file is None:
            return node.function
        return f"{node.function} ({node.file.rpartition('/')[2]}:{node.first_line})"
