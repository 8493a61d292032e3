"""The lines of JSON in a spool: everything that is rare or of no fixed size."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

import msgspec

from gilmon.model import Natural, Time


class Note(msgspec.Struct, tag_field="note", tag=str.lower):
    pass


class Process(Note):
    pid: Natural
    name: str
    parent_pid: Natural
    host: str
    recording: str
    is_worker: bool
    gil_disabled: bool
    switch_interval_ns: Natural
    cwd: str
    package: str
    calls: bool
    is_whole_program: bool = False
    records_pauses: bool = False
    python: tuple[Natural, ...] = ()
    # The rest are set by whoever attached to it.
    is_attached: bool = False
    is_sampled: bool = False
    # When its program started, and under which folder we see its files.
    started_ns: Natural = 0
    root: str = ""


class Rank(Note):
    rank: Natural
    world_size: Natural | None
    backend: str


class Stop(Note):
    ticks: Natural
    switch_interval_ns: Natural
    error: str = ""
    tid: Natural = 0
    traceback: list[tuple[str, Natural, str]] = []


class Notice(Note):
    kind: str
    message: str


class Thread(Note):
    tid: Natural
    ticks: Natural
    name: str
    new: int


class Exit(Note):
    tid: Natural
    ticks: Natural


class Scheduler(Note):
    tid: Natural
    ticks: Natural
    name: str
    cpus: str
    cpu_ns: Natural
    run_queue_ns: Natural


class Team(Note):
    """Busy threads that never take the GIL."""

    ticks: Natural
    library: str
    threads: Natural


class Descriptors(Note):
    slots: Natural


class Code(Note):
    id: int
    file: str
    function: str


class Stack(Note):
    id: int
    frames: list[Natural]  # A code's id, then the line, for each frame.


class Columns(Note):
    """Of the source of an instruction in the innermost frame of a stack, in bytes."""

    stack: int
    instruction: int
    start: Natural
    more_lines: Natural
    end: Natural


class Symbol(Note):
    id: int
    function: str
    library: str
    interpreter: int
    path: str = ""


class Native(Note):
    id: int
    symbols: list[int]
    syscall: str


class Call(Note):
    id: int
    parent: int
    line: int  # In the caller.
    function: str
    file: str | None = None  # None for a C function.
    first_line: int = 0


class Whereabouts(Note):
    tid: Natural
    ticks: Natural
    stack: int


class Fork(Note):
    tid: Natural
    began: Natural  # Both in ticks.
    ended: Natural
    stack: list[tuple[str, Natural, str]]


class GilImport(Note):
    """A free-threaded interpreter has had its GIL on since then, or since before it recorded."""

    ticks: Natural
    module: str
    stack: list[tuple[str, Natural, str]]


class Muted(Note):
    tid: Natural
    began: Natural  # Both in ticks.
    ended: Natural


class Hang(Note):
    ticks: Natural
    text: str
    # Found for someone who had attached. The program's own spools get such notes too.
    by_visitor: int = 0


class Standstill(Note):
    """This thread has not touched the GIL for `ns`. With no text: it has again."""

    ticks: Natural
    ns: Natural
    name: str = ""
    stack: int = 0
    text: str = ""


class Missed(Note):
    """Time in which sampling did not look, or did not find who was waiting."""

    ticks: Natural
    ns: Natural


class Loop(Note):
    """This thread has run an event loop from `began` to `ticks`."""

    tid: Natural
    began: Natural
    ticks: Natural
    listened: Natural  # The ticks at which it first did, or zero.
    turns: Natural


class Freeze(Note):
    """A loop's turn from `began` to `ticks`, or at least so far. It began `late_ns` after it was
    due."""

    tid: Natural
    began: Natural
    ticks: Natural
    late_ns: Natural
    run_queue_ns: Natural


class Cycle(Note):
    """A run of torch.profiler for that recording has begun, or has ended."""

    recording: str
    began: Natural  # In ticks. They also name the file of its events.
    has_ended: bool
    wall_offset: Time  # How far Unix time was ahead of the monotonic clock.


class Quota(Note):
    """As in csrc/os/cpu_quota.h."""

    ticks: Natural
    quota_us: Natural
    period_us: Natural
    throttled_periods: Natural


class Lost(Note):
    """The file with all that came before was deleted."""


_AnyNote = (
    Process | Rank | Stop | Notice | Thread | Exit | Scheduler | Team | Descriptors
    | Code | Stack | Columns | Symbol | Native | Call | Whereabouts | Fork | Muted | Hang
    | Standstill | Missed | GilImport | Loop | Freeze | Cycle | Quota | Lost
)  # fmt: skip
_DECODER = msgspec.json.Decoder(_AnyNote)
_KINDS = {kind.__name__.lower() for kind in Note.__subclasses__()}


class _AnyKind(msgspec.Struct):
    note: str


N = TypeVar("N", bound=Note)


class Notes:
    def __init__(self) -> None:
        self._by_type: dict[type[Note], list[Note]] = defaultdict(list)
        self._named: dict[str, set[int]] = defaultdict(set)
        self.python_threads: set[int] = set()
        # When a new thread had the id of an earlier one.
        self.reuse_ticks: list[int] = []
        self.unknown_kinds: set[str] = set()

    def add(self, lines: bytes) -> None:
        # The kernel's names for threads and files need not be UTF-8.
        for line in lines.decode(errors="replace").split("\n")[:-1]:
            # After a damaged line, the rest is still worth having.
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                if (kind := msgspec.json.decode(line, type=_AnyKind).note) in _KINDS:
                    note = _DECODER.decode(line)
                    self._by_type[type(note)].append(note)
                    if isinstance(note, Thread | Scheduler):
                        self._note_name(note)
                else:
                    self.unknown_kinds.add(kind)

    def _note_name(self, note: Thread | Scheduler) -> None:
        self._named[note.name].add(note.tid)
        if isinstance(note, Thread):
            if note.new and note.tid in self.python_threads:
                self.reuse_ticks.append(note.ticks)
            self.python_threads.add(note.tid)

    def of(self, kind: type[N]) -> list[N]:
        return cast("list[N]", self._by_type[kind])

    def threads_named(self, is_wanted: Callable[[str], bool]) -> list[int]:
        """The ids of those that Python or the kernel has ever given such a name."""
        return [tid for name, tids in self._named.items() if is_wanted(name) for tid in tids]

    def last(self, kind: type[N]) -> N | None:
        return next(reversed(self.of(kind)), None)
