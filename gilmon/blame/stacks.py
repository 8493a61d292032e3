"""Turns a spool's numbered stacks into frames that a person can read."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from gilmon.blame.evidence import NativeStack, Symbol, native_stack, program_frames
from gilmon.blame.instructions import Instruction, instruction_of, source_around, source_lines
from gilmon.sites import Frame
from gilmon.spool import notes
from gilmon.spool.reader import Spool

_MAX_SOURCE_LINE = 160


class Stacks:
    def __init__(self, spool: Spool) -> None:
        self._process = spool.identity
        spool_notes = spool.notes
        self._start = self._process.started_ns or spool.clock.start
        self._codes = {code.id: code for code in spool_notes.of(notes.Code)}
        self._stacks = {stack.id: stack.frames for stack in spool_notes.of(notes.Stack)}
        self._symbols = {
            note.id: Symbol(note.function, note.library, bool(note.interpreter), note.path)
            for note in spool_notes.of(notes.Symbol)
        }
        self._natives = {native.id: native for native in spool_notes.of(notes.Native)}
        self._columns = {(c.stack, c.instruction): c for c in spool_notes.of(notes.Columns)}
        self.instruction = functools.cache(self._instruction)
        self.python = functools.cache(self._python)
        self.native = functools.cache(self._native)
        self._frame = functools.cache(self._make_frame)
        self._lines = functools.cache(self._read_lines)

    def frames(self, places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
        """Turns each (file, line, function), innermost first, into a frame, less gilmon's own."""
        return program_frames(places, self._process.package, self._frame)

    def _python(self, stack_id: int) -> tuple[Frame, ...]:
        numbers = self._stacks.get(stack_id, [])
        codes = [self._codes[code] for code in numbers[::2] if code in self._codes]
        if len(codes) * 2 != len(numbers):
            return ()
        lines = numbers[1::2]
        return self.frames((c.file, line, c.function) for c, line in zip(codes, lines, strict=True))

    def _instruction(self, stack_id: int, offset: int) -> Instruction:
        """Returns what the source shows of the instruction at `offset` in the innermost frame."""
        columns = self._columns.get((stack_id, offset))
        stack = self.python(stack_id)
        # gilmon's own frames are not in the stack.
        if columns is None or not stack or stack[0].line != self._stacks[stack_id][1]:
            return Instruction()
        place = stack[0].line, columns.start, columns.more_lines, columns.end
        return instruction_of(*source_around(self._lines(stack[0].file), *place))

    def _make_frame(self, file: str, line: int, function: str) -> Frame:
        if not file.startswith("<"):
            file = os.path.normpath(os.path.join(self._process.cwd, file))
        lines = self._lines(file)
        source = lines[line - 1].strip() if 0 < line <= len(lines) else ""
        return Frame(file, line, function, source[:_MAX_SOURCE_LINE])

    def _read_lines(self, file: str) -> list[str]:
        return source_lines(Path(self._process.root + file), self._start)

    def _native(self, native_id: int) -> NativeStack:
        native = self._natives.get(native_id)
        if native is None:
            return NativeStack()
        return native_stack(
            map(self._symbols.get, native.symbols), native.syscall, self._process.package
        )
