"""Defines a spool's notes: lines of JSON for everything that is rare or has no fixed size."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

import msgspec

from gilmon.model import Experiment, Natural, Time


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
    # It is a monitor's, whose oldest data gives way to the newest.
    is_rolling: bool = False
    python: tuple[Natural, ...] = ()
    # The remaining fields are set by whoever attached to the process.
    is_attached: bool = False
    is_sampled: bool = False
    # These say when its program started, and under which folder its files are seen from outside.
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
    """Counts a library's busy threads that never take the GIL."""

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
    frames: list[Natural]  # Each frame is a code's id followed by the line.


class Columns(Note):
    """Locates the source of an instruction in a stack's innermost frame. Columns are in bytes."""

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
    line: int  # This is the line in the caller.
    function: str
    file: str | None = None  # A C function has no file.
    first_line: int = 0


class Whereabouts(Note):
    tid: Natural
    ticks: Natural
    stack: int


class Fork(Note):
    tid: Natural
    began: Natural  # Both times are in ticks.
    ended: Natural
    stack: list[tuple[str, Natural, str]]


class GilImport(Note):
    """A free-threaded interpreter has had its GIL on since `ticks`, or since before recording."""

    ticks: Natural
    module: str
    stack: list[tuple[str, Natural, str]]


class Muted(Note):
    tid: Natural
    began: Natural  # Both times are in ticks.
    ended: Natural


class Hang(Note):
    ticks: Natural
    text: str
    # This is set if the hang was found for someone who had attached. The program's own spools get
    # such notes too.
    by_visitor: int = 0


class Standstill(Note):
    """This thread has not touched the GIL for `ns`. A note with no text says that it has again."""

    ticks: Natural
    ns: Natural
    name: str = ""
    stack: int = 0
    text: str = ""


class Missed(Note):
    """For `ns`, sampling did not look, or did not find who was waiting."""

    ticks: Natural
    ns: Natural


class Loop(Note):
    """This thread has run an event loop from `began` to `ticks`."""

    tid: Natural
    began: Natural
    ticks: Natural
    # The loop first listened on a socket at these ticks, or never if they are zero.
    listened: Natural
    turns: Natural


class Freeze(Note):
    """A loop's turn has lasted from `began` to `ticks`, and may still go on.

    It began `late_ns` after it was due.
    """

    tid: Natural
    began: Natural
    ticks: Natural
    late_ns: Natural
    run_queue_ns: Natural


class Cycle(Note):
    """A run of torch.profiler for that recording has begun, or has ended."""

    recording: str
    began: Natural  # This is in ticks, which also name the file of the cycle's events.
    has_ended: bool
    wall_offset: Time  # Unix time was this far ahead of the monotonic clock.


class Quota(Note):
    """Holds a reading of the CPU quota. csrc/os/cpu_quota.h explains the fields."""

    ticks: Natural
    quota_us: Natural
    period_us: Natural
    throttled_periods: Natural


class Device(Note):
    """The process has given a GPU work, or may have done so unseen."""


class Experiments(Note):
    """These are the results so far, as in the model's class of this name."""

    results: list[Experiment]
    steps_needed: Natural


class Frozen(Note):
    """The program has called gc.freeze()."""


class Full(Note):
    """The recording has reached its limit, and ends here although the program goes on."""


class Group(Note):
    """These ranks have met in a collective or a transfer. The marks give them this number."""

    number: Natural
    ranks: list[Natural]


class Lost(Note):
    """The file with all that came before was deleted."""


_AnyNote = (
    Process | Rank | Stop | Notice | Thread | Exit | Scheduler | Team | Descriptors
    | Code | Stack | Columns | Symbol | Native | Call | Whereabouts | Fork | Muted | Hang
    | Standstill | Missed | GilImport | Loop | Freeze | Cycle | Quota | Device
    | Experiments | Frozen | Full | Group | Lost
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
        # At each of these ticks, a new thread had the id of an earlier one.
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
        """Returns the ids of the threads that Python or the kernel has ever given such a name."""
        return [tid for name, tids in self._named.items() if is_wanted(name) for tid in tids]

    def last(self, kind: type[N]) -> N | None:
        return next(reversed(self.of(kind)), None)
