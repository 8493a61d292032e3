"""What a trace says, whatever file it came from. Times are Unix nanoseconds."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
import numpy.typing as npt
from msgspec import Meta, Struct

Ints = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float64]
Mask = npt.NDArray[np.bool_]
Natural = Annotated[int, Meta(ge=0, lt=2**62)]
Cause = Literal["python", "native", "blocked", "dealloc", "gc", "unknown"]

# GIL times are multiples of this. Chrome JSON keeps time as a double of microseconds, good to
# about a nanosecond; on the grid it reads back exactly and neighbouring slices never overlap.
GRID_NS = 8

_LIBRARY_PATH = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]lib(64)?[/\\]python3\.\d+t?[/\\]|^<frozen "
)


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    file: str
    line: int
    function: str
    source: str = ""

    @property
    def in_library(self) -> bool:
        return _LIBRARY_PATH.search(self.file) is not None

    @property
    def file_name(self) -> str:
        return "/".join(self.file.split("/")[-2 if self.file.endswith("/__init__.py") else -1 :])

    @property
    def place(self) -> str:
        return f"{self.file_name}:{self.line}"


class NativeFrame(Struct, frozen=True, gc=False):
    function: str
    library: str

    @property
    def is_named(self) -> bool:
        return not self.function.startswith(f"{self.library}+0x")

    @property
    def is_destructor(self) -> bool:
        """Whether it is named as a Python type's tp_dealloc is."""
        return re.search("dealloc(?!at)", self.function.lower()) is not None


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame outside the standard library and installed packages."""
    return next((frame for frame in stack if not frame.in_library), None)


class Site(Struct, frozen=True):
    """Where a thread stood and what it was doing. Stacks are innermost first."""

    stack: tuple[Frame, ...] = ()
    native: tuple[NativeFrame, ...] = ()
    cause: Cause = "unknown"
    syscall: str | None = None
    generation: int | None = None

    @property
    def frame(self) -> Frame | None:
        """The line that a user would look at first."""
        return user_frame(self.stack) or next(iter(self.stack), None)

    @property
    def native_path(self) -> list[NativeFrame]:
        """Outermost first. Freeing begins at the destructor nearest to the work."""
        path = list(self.native[::-1])
        destructors = [i for i, frame in enumerate(path) if frame.is_destructor]
        return path[destructors[-1] :] if destructors and self.cause == "dealloc" else path

    @property
    def native_call(self) -> str:
        """The native stack in a few words, as in "THPStorage_dealloc > munmap"."""
        path = [frame for frame in self.native_path if frame.is_named] or self.native_path[:1]
        ends = path[:1] + (path[-1:] if self.syscall else [])
        return " > ".join(dict.fromkeys(frame.function for frame in ends))


UNKNOWN_SITE = 0


@dataclass(frozen=True)
class Spans:
    """Intervals as columns. What `label` and `value` mean is said where each table is declared."""

    thread: Ints
    start: Ints
    end: Ints
    label: Ints
    value: Ints

    @classmethod
    def of(cls, thread: Any, start: Any, end: Any, label: Any = 0, value: Any = 0) -> Spans:
        columns = [np.asarray(column, np.int64) for column in (thread, start, end, label, value)]
        return cls(*np.broadcast_arrays(*columns))

    @classmethod
    def empty(cls) -> Spans:
        return cls.of([], [], [])

    @classmethod
    def join(cls, parts: Sequence[Spans]) -> Spans:
        if len(parts) <= 1:
            return parts[0] if parts else cls.empty()
        return cls(*map(np.concatenate, zip(*(part.columns for part in parts), strict=True)))

    @property
    def columns(self) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        return self.thread, self.start, self.end, self.label, self.value

    @property
    def duration(self) -> Ints:
        return self.end - self.start

    @property
    def density(self) -> Floats:
        """For holds and blame: the share of the span in which the GIL was really held."""
        return self.value / np.maximum(self.duration, 1)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Ints | Mask | slice) -> Spans:
        return Spans(*(column[rows] for column in self.columns))

    def by_start(self) -> Spans:
        return self[np.lexsort((self.thread, -self.end, self.start))]

    def shifted(self, nanoseconds: int) -> Spans:
        start, end = self.start + nanoseconds, self.end + nanoseconds
        return Spans(self.thread, start, end, self.label, self.value)

    def labelled(self, *labels: int) -> Spans:
        return self[np.isin(self.label, labels)]


class Thread(Struct):
    tid: int
    name: str
    start: int
    end: int
    kernel_name: str = ""
    cpu_ns: int = 0
    run_queue_ns: int = 0
    # Where it stood when it was last seen standing still, or when an exception ended the trace.
    last_seen: tuple[Frame, ...] = ()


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
    cpus: list[int] = []
    switch_interval_ns: int = 5_000_000
    gil_disabled: bool = False
    dropped_events: int = 0
    complete: bool = True
    # Known to have died before it ended its recording.
    terminated: bool = False
    explicit_steps: bool = False
    descriptor_doublings: int = 0
    error: str = ""
    hangs: list[str] = []
    # (kind, message) for what the recording could not see.
    notices: list[tuple[str, str]] = []


@dataclass
class Process:
    """One process's GIL. `thread` columns index `threads`; every table is in order of start."""

    facts: ProcessFacts
    start: int
    end: int
    threads: list[Thread]
    sites: list[Site]
    # label: how many holds it stands for, more than one if folded. value: the time held.
    holds: Spans
    # label: the site at which the thread waited.
    waits: Spans
    # Covers the part of each hold in which someone waited. label: the site. value: the time held.
    blame: Spans
    # label: an `Activity`.
    activities: Spans = field(default_factory=Spans.empty)
    # label: the step's number. value: the thread's time on the run queue during it.
    steps: Spans = field(default_factory=Spans.empty)
    # label: an index into `call_names`.
    calls: Spans = field(default_factory=Spans.empty)
    call_names: list[str] = field(default_factory=list)


Lane = tuple[int | str, int | str]


@dataclass
class TorchEvents:
    """What the analysis needs of torch's events. `thread` indexes `lanes`, `label` `names`."""

    lanes: list[Lane] = field(default_factory=list)  # (pid, tid)
    names: list[str] = field(default_factory=list)
    ops: Spans = field(default_factory=Spans.empty)
    regions: Spans = field(default_factory=Spans.empty)
    # value, in both: the correlation id that ties work on a device to the call that launched it.
    kernels: Spans = field(default_factory=Spans.empty)
    launches: Spans = field(default_factory=Spans.empty)
    # From each start of torch.profiler to its stop.
    windows: Spans = field(default_factory=Spans.empty)

    def named(self, spans: Spans, *prefixes: str) -> Mask:
        matches = np.array([name.startswith(prefixes) for name in self.names], bool)
        return matches[spans.label]


@dataclass
class Rank:
    """A training process with its workers, and what torch recorded of it."""

    number: int | None
    world_size: int | None
    processes: list[Process]
    torch: TorchEvents = field(default_factory=TorchEvents)
    # torch's pid for the training process, if merging had to change it.
    torch_pid: int | None = None
