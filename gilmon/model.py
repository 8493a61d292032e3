"""What a trace says, whatever file it came from. Times are Unix nanoseconds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
import numpy.typing as npt
from msgspec import Meta, Struct, structs

from gilmon.sites import Frame, Manner, Site

Ints = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float64]
Mask = npt.NDArray[np.bool_]
Natural = Annotated[int, Meta(ge=0, lt=2**62)]
Time = Annotated[int, Meta(gt=-(2**62), lt=2**62)]

# GIL times are multiples of this. Chrome JSON keeps time as a double of microseconds, good to
# about a nanosecond; on the grid it reads back exactly and neighbouring slices never overlap.
GRID_NS = 8

# An event loop is frozen if it does not poll for its events for this long.
FREEZE_NS = 10_000_000

UNKNOWN_SITE = 0
NOBODY = -1


T = TypeVar("T", bound="Table")
S = TypeVar("S", bound="Spans")
B = TypeVar("B", bound="Blocks")

_EMPTY: dict[type, Table] = {}


def _repeated(column: Any, count: int) -> Any:
    return np.ndarray(count, column.dtype, column.flat[:1].tobytes(), strides=(0,))


def _is_repeated(column: Any) -> bool:
    return column.strides == (0,) and len(column) > 0


def _joined(columns: list[Any]) -> Any:
    if len(columns) == 1:
        return columns[0]
    if all(_is_repeated(column) and column[0] == columns[0][0] for column in columns):
        return _repeated(columns[0], sum(map(len, columns)))
    return np.concatenate(columns)


@dataclass(frozen=True)
class Table:
    """Columns of numbers, all equally long."""

    # If this is set, a column that is given as one number takes no memory, and cannot be written.
    is_frugal = False

    @classmethod
    def of(cls: type[T], *columns: Any, **named: Any) -> T:
        """A number stands for a whole column of it, and a column that is left out is zero."""
        types = cls._column_types()
        given = dict(zip(types, columns, strict=False), **named)
        arrays: list[Any] = [np.asarray(given.get(name, 0), dtype) for name, dtype in types.items()]
        if not (count := max([len(array) for array in arrays if array.ndim], default=0)):
            return cls.empty()
        fill = _repeated if cls.is_frugal else np.ndarray.repeat
        return cls(*[array if array.ndim else fill(array, count) for array in arrays])

    @classmethod
    def empty(cls: type[T]) -> T:
        # A trace of a thousand brief processes has a million small tables, most of them empty.
        if cls not in _EMPTY:
            _EMPTY[cls] = cls(*(np.zeros(0, dtype) for dtype in cls._column_types().values()))
        return cast(T, _EMPTY[cls])

    @classmethod
    @functools.cache
    def _column_types(cls) -> dict[str, type]:
        return {f.name: np.float64 if f.type == Floats else np.int64 for f in fields(cls)}

    @classmethod
    def join(cls: type[T], parts: Sequence[T]) -> T:
        """Joins those of the parts' columns that this kind of table has."""
        if not (filled := [part.__dict__ for part in parts if len(part)]):
            return cls.empty()
        return cls(*[_joined([part[name] for part in filled]) for name in cls._column_types()])

    def __len__(self) -> int:
        for column in self.__dict__.values():
            return len(column)
        return 0

    def __getitem__(self: T, rows: Ints | Mask | slice) -> T:
        columns = self.__dict__.values()
        if isinstance(rows, slice):
            return type(self)(*[column[rows] for column in columns])
        if rows.dtype.kind == "b":
            if np.count_nonzero(rows) == len(rows):
                return self
            rows = rows.nonzero()[0]
        if not len(rows):
            return self.empty()
        return type(self)(
            *[_repeated(c, len(rows)) if _is_repeated(c) else c[rows] for c in columns]
        )


@dataclass(frozen=True)
class Spans(Table):
    """Stretches of time, each on one thread."""

    thread: Ints
    start: Ints
    end: Ints

    @property
    def duration(self) -> Ints:
        return self.end - self.start

    def by_start(self: S) -> S:
        """Of those that start together, the longest comes first."""
        if len(self) < 2:
            return self
        spans = self[np.argsort(self.start, kind="stable")]
        if (spans.start[1:] == spans.start[:-1]).any():
            return spans[np.lexsort((spans.thread, -spans.end, spans.start))]
        return spans

    def without_overlaps(self: S, exclusive: Mask) -> S:
        """Cuts from each of the `exclusive` spans the time that an earlier one of them has."""
        spans = self
        if (np.diff(spans.start) < 0).any():
            order = np.argsort(spans.start, kind="stable")
            spans = spans[order]
            exclusive = exclusive[order]
        reach = np.append(0, np.maximum.accumulate(spans.end * exclusive))[:-1]
        spans = replace(spans, start=np.maximum(spans.start, reach * exclusive))
        return spans[spans.duration > 0]

    def shifted(self: S, nanoseconds: int | Ints) -> S:
        return replace(self, start=self.start + nanoseconds, end=self.end + nanoseconds)


@dataclass(frozen=True)
class _Held(Spans):
    # Less than the duration where several holds are folded into one row.
    held: Ints

    @property
    def density(self) -> Floats:
        return self.held / np.maximum(self.duration, 1)


@dataclass(frozen=True)
class Holds(_Held):
    """A folded row lies wholly inside or wholly outside each of the process's `waits`."""

    count: Ints


@dataclass(frozen=True)
class Blame(_Held):
    """Pieces of holds, which cover the time in which someone waited."""

    site: Ints


@dataclass(frozen=True)
class Waits(Spans):
    site: Ints


@dataclass(frozen=True)
class FoldedWaits(Waits):
    """Totals of a thread's brief waits in a stretch of time. The stretch has a row for each site
    at which the thread waited. A pause of a free-threaded interpreter is a stretch too, or one for
    each thread that was in its way."""

    count: Ints
    waited: Ints
    longest: Ints
    # The most time that other threads held the GIL during one of them.
    longest_kept: Ints
    of_one_interval: Ints

    @property
    def density(self) -> Floats:
        return self.waited / np.maximum(self.duration, 1)


@dataclass(frozen=True)
class FoldedBlame(Spans):
    """Who caused the folded waits of the same thread and stretch, by holder and site."""

    holder: Ints
    site: Ints
    caused: Ints
    # The holds that the thread sat through, and the longest that it sat through one.
    holds: Ints
    longest: Ints
    # The waits that this holder prolonged.
    waits: Ints
    waits_of_one_interval: Ints


@dataclass(frozen=True)
class Blocks(Spans):
    """Times in which a thread waited for something other than the GIL."""

    kind: Ints  # A `Blocked`.
    site: Ints
    # The thread that ended it, or NOBODY, and how long before the end it did so.
    waker: Ints
    lag: Ints


@dataclass(frozen=True)
class FoldedBlocks(Blocks):
    """Totals of a thread's brief blocks in a stretch of time. The stretch has a row for each kind,
    site and waker."""

    count: Ints
    blocked: Ints

    @property
    def density(self) -> Floats:
        return self.blocked / np.maximum(self.duration, 1)


@dataclass(frozen=True)
class Freezes(Spans):
    """Long turns of an event loop. Each has a row for each site at which its thread was seen."""

    site: Ints
    # The time that the samples at this site stand for, and the part of it with the GIL held.
    seen: Ints
    held: Ints
    run_queue: Ints  # In the whole freeze.


@dataclass(frozen=True)
class Activities(Spans):
    kind: Ints  # An `Activity`.

    def of_kind(self, *kinds: int) -> Activities:
        return self[np.isin(self.kind, kinds)] if len(self) else self


@dataclass(frozen=True)
class Steps(Spans):
    number: Ints
    run_queue: Ints
    cpu: Ints


@dataclass(frozen=True)
class Calls(Spans):
    name: Ints  # An index into the owner's list of names.


@dataclass(frozen=True)
class DeviceCalls(Calls):
    # Ties work on a device to the call that launched it.
    correlation: Ints


def lasts_one_interval(waits: Spans, switch_interval_ns: int) -> Mask:
    """A wait does so if its holder had to be asked for the GIL, and gave it up at once."""
    intervals = waits.duration / max(switch_interval_ns, 1)
    return (intervals >= 0.95) & (intervals <= 1.3)


class EventLoop(Struct):
    """From the first turn of a thread's loops to the last."""

    start: Time
    end: Time
    turns: Natural
    listened: Time | None = None  # When it first did so on a socket.

    def shifted(self, nanoseconds: int) -> EventLoop:
        listened = None if self.listened is None else self.listened + nanoseconds
        return EventLoop(self.start + nanoseconds, self.end + nanoseconds, self.turns, listened)


class Work(Struct, frozen=True):
    """A line at which a thread was seen while the trainer was blocked."""

    stack: tuple[Frame, ...]
    manner: Literal["holding", "running", "asleep"]
    seen: Natural


def surely_seen(work: Sequence[Work], share: float) -> tuple[Work, ...]:
    """Narrows the sightings to a share of the time that they cover. They do not say when they were
    made, so each line keeps only those that cannot all have been at other times."""
    total = sum(each.seen for each in work)
    others = round(total * (1 - share))
    kept = [structs.replace(each, seen=each.seen - others) for each in work if each.seen > others]
    return (*kept, Work((), "running", total - others - sum(each.seen for each in kept)))


class Thread(Struct):
    tid: Natural
    name: str
    start: Time
    end: Time
    kernel_name: str = ""
    cpu_ns: int = 0
    run_queue_ns: int = 0
    # Where it stood when it was last seen standing still, or when an exception ended the trace.
    last_seen: tuple[Frame, ...] = ()
    # How often it was seen at each line while it held the GIL and nobody waited.
    seen_holding: tuple[tuple[Frame, Natural], ...] = ()
    # The most frequent come first, and one with no stack stands for the rest.
    work: tuple[Work, ...] = ()
    # Whether it wakes others, and was often seen to wait for input other than from a lock.
    listens: bool = False
    # A finalizer that most of its collections' time is in, or else the line that sets
    # most of it off.
    finalizer: Frame | None = None
    collects_at: Frame | None = None
    # How `cpu_ns` and `run_queue_ns` grew: rows of the time since the process's start and the two.
    usage: tuple[tuple[Natural, Natural, Natural], ...] = ()
    loop: EventLoop | None = None

    def shifted(self, nanoseconds: int) -> Thread:
        start, end = self.start + nanoseconds, self.end + nanoseconds
        loop = self.loop and self.loop.shifted(nanoseconds)
        return structs.replace(self, start=start, end=end, loop=loop)


def is_helper(thread_name: str) -> bool:
    """Tells whether the thread is one of gilmon's."""
    return thread_name.startswith("gilmon-")


def does_own_work(thread_name: str) -> bool:
    """The listener runs the user's callback, so what it does to others is reported. So are the
    waits of `gilmon.expect`'s probe."""
    return is_helper(thread_name) and thread_name not in ("gilmon-listen", "gilmon-probe")


def is_autograd(thread_name: str) -> bool:
    """torch starts one for each device. They work while the caller of backward() sleeps."""
    return thread_name.startswith("pt_autograd")


def is_pin_memory(thread_name: str) -> bool:
    return thread_name.endswith("(_pin_memory_loop)")


class Standstill(Struct):
    """The main or stepping thread was not seen to touch the GIL, up to the end of a visit."""

    thread: str
    duration_ns: Natural
    stack: tuple[Frame, ...]
    # Where all threads stood, as a hang's diagnosis has it.
    text: str


class GilImport(Struct):
    """What turned a free-threaded interpreter's GIL on for good."""

    module: str  # Empty if it is not known.
    stack: tuple[Frame, ...]
    # Since the start of the recording. Zero if it was before.
    after_ns: Natural


class Experiment(Struct):
    """What a trial gained, or why it has no result. Its times are of the mean step."""

    kind: Literal["hold_back", "switch_interval", "gc_freeze", "gc_in_step"]
    # These threads were held back, or were slowed to `others_speed` by a shorter interval.
    thread: str
    steps: Natural
    # The run would have needed so many steps in all. It is zero if it had enough.
    steps_needed: Natural = 0
    skipped: str = ""
    before_ns: Annotated[float, Meta(ge=0, le=1e18)] = 0
    after_ns: Annotated[float, Meta(ge=0, le=1e18)] = 0
    error_ns: Annotated[float, Meta(ge=0, le=1e18)] = 0
    apply: str = ""
    others_speed: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    grown_bytes: Natural = 0

    @property
    def gain_ns(self) -> float:
        return self.before_ns - self.after_ns

    @property
    def has_gained(self) -> bool:
        return not self.skipped and self.gain_ns > self.error_ns


class Experiments(Struct):
    results: list[Experiment]
    # The run ended before any trial was chosen, and would have needed so many steps.
    steps_needed: Natural


class Machine(NamedTuple):
    """Processes with equal ones share their cores."""

    host: str
    cpus: tuple[int, ...]
    cores: float


class ProcessFacts(Struct):
    pid: int
    name: str = "python"
    parent_pid: int = 0
    host: str = ""
    # The same for every file cut from one recording of one process.
    recording: str = ""
    is_worker: bool = False
    rank: int | None = None
    world_size: int | None = None
    backend: str = ""
    # These are the groups of ranks in which it has waited, if there is more than the whole job.
    groups: list[list[Natural]] = []
    python: tuple[Natural, ...] = ()  # Its version, if that is known.
    cpus: list[int] = []
    # The cores' worth of time that its container may use, and the share of the recording's
    # periods in which it was stopped for having used that up.
    cpu_quota: Annotated[float, Meta(gt=0)] | None = None
    throttled_share: Annotated[float, Meta(ge=0, le=1)] = 0
    switch_interval_ns: int = 5_000_000
    # At the start of the recording.
    gil_disabled: bool = False
    records_pauses: bool = False
    gil_import: GilImport | None = None
    dropped_events: int = 0
    complete: bool = True
    has_gaps: bool = False  # Anywhere in the recording.
    # Some of its data is missing, and nothing says how much.
    is_partial: bool = False
    # Known to have died before it ended its recording.
    terminated: bool = False
    explicit_steps: bool = False
    # The recording began with the program, and so has its imports and set-up.
    is_whole_program: bool = False
    # The recording began in the middle of the program, and is cut off at its end.
    is_attached: bool = False
    # A monitor cut it from a longer recording, for the sake of what happened at its end.
    is_dump: bool = False
    # From outside, so that its holds and waits are estimates.
    is_sampled: bool = False
    # The time in which sampling did not look, or did not find who waited.
    missed_ns: Natural = 0
    standstill: Standstill | None = None
    # For how long from the start its main thread was mostly seen importing.
    imports_ns: Natural = 0
    # It has given a GPU work, or may have done so unseen.
    uses_device: bool = False
    experiments: Experiments | None = None
    # The program has called gc.freeze().
    has_frozen_objects: bool = False
    descriptor_doublings: int = 0
    # By the library that started them, or "": the threads that were busy and never took the GIL,
    # at a time when the process was short of cores.
    native_threads: dict[str, Natural] = {}
    error: str = ""
    hangs: list[str] = []
    # When each was diagnosed, since the start of the recording. gilmon 0.1 did not say.
    hang_times: list[Natural] = []
    # (kind, message) for what the recording could not see.
    notices: list[tuple[str, str]] = []

    @property
    def cores(self) -> float:
        """Tells how many it can keep busy, or 0 if that is not known."""
        return min(len(self.cpus), self.cpu_quota or len(self.cpus))

    @property
    def worker(self) -> str:
        return self.name if self.is_worker else ""

    @property
    def machine(self) -> Machine:
        return Machine(self.host, tuple(self.cpus), self.cores)

    @property
    def never_had_a_gil(self) -> bool:
        return self.gil_disabled and self.gil_import is None


@dataclass
class Process:
    """One process's GIL. Columns of threads and sites index the two lists, and every table is in
    order of start."""

    facts: ProcessFacts
    start: int
    end: int
    threads: list[Thread]
    sites: list[Site]
    holds: Holds = field(default_factory=Holds.empty)
    waits: Waits = field(default_factory=Waits.empty)
    blame: Blame = field(default_factory=Blame.empty)
    # Only where the waits were too many to keep. Each wait is here or in `waits`, never both.
    folded_waits: FoldedWaits = field(default_factory=FoldedWaits.empty)
    folded_blame: FoldedBlame = field(default_factory=FoldedBlame.empty)
    activities: Activities = field(default_factory=Activities.empty)
    steps: Steps = field(default_factory=Steps.empty)
    calls: Calls = field(default_factory=Calls.empty)
    call_names: list[str] = field(default_factory=list)
    blocks: Blocks = field(default_factory=Blocks.empty)
    folded_blocks: FoldedBlocks = field(default_factory=FoldedBlocks.empty)
    freezes: Freezes = field(default_factory=Freezes.empty)

    def in_pause(self, sites: Ints, manner: Manner | None = None) -> Mask:
        """Tells whether each of these sites is of a pause, or of one in which a thread waited
        so."""
        fits = [site.pause == manner if manner else site.pause is not None for site in self.sites]
        return np.array(fits, bool)[sites]

    def shifted(self, nanoseconds: int) -> Process:
        threads = [thread.shifted(nanoseconds) for thread in self.threads]
        start, end = self.start + nanoseconds, self.end + nanoseconds
        moved = replace(self, start=start, end=end, threads=threads)
        vars(moved).update({name: t.shifted(nanoseconds) for name, t in tables_of(self).items()})
        return moved


Lane = tuple[int | str, int | str]


@dataclass
class TorchEvents:
    """What the analysis needs of torch's events. Here `thread` columns index `lanes`."""

    lanes: list[Lane] = field(default_factory=list)  # (pid, tid)
    names: list[str] = field(default_factory=list)
    ops: Calls = field(default_factory=Calls.empty)
    regions: Calls = field(default_factory=Calls.empty)
    kernels: DeviceCalls = field(default_factory=DeviceCalls.empty)
    launches: DeviceCalls = field(default_factory=DeviceCalls.empty)
    # From each start of torch.profiler to its stop.
    windows: Calls = field(default_factory=Calls.empty)

    def named(self, calls: Calls, *prefixes: str) -> Mask:
        matches = np.array([name.startswith(prefixes) for name in self.names], bool)
        return matches[calls.name]


def tables_of(owner: Process | TorchEvents) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if isinstance(value, Spans)}


@dataclass
class Rank:
    """A training process with its workers, and what torch recorded of it."""

    number: int | None
    world_size: int | None
    processes: list[Process]
    torch: TorchEvents = field(default_factory=TorchEvents)
    # torch's pid for the training process, if merging had to change it.
    torch_pid: int | None = None
