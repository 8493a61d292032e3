"""The native core (csrc/). Internal."""

from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, TypedDict

class Capabilities(TypedDict):
    gil_disabled: bool
    pause_obstacle: str
    cycle_counter: bool
    cpu_stack_obstacle: str
    syscalls: bool
    scheduler: bool
    subinterpreters: bool

def start() -> None:
    """Installs the hooks and starts the threads. Raises RuntimeError if the self-test fails."""

def stop() -> None: ...
def print_uncaught(error: BaseException) -> None:
    """As the interpreter does: through sys.excepthook, and setting sys.last_value."""

def capabilities() -> Capabilities: ...
def open_spool(
    path: bytes, preamble: bytes, size_limit: int, refuge: bytes, manifest: bytes, owner: int
) -> None:
    """csrc/output/spool_file.h explains the last three. The path is the spool's name from then
    on."""

def locate_spool(name: bytes) -> tuple[bytes, bool]:
    """Returns where the file is now, and whether it has all of its data so far."""

def close_spool(name: bytes, last_notes: bytes) -> tuple[bytes, bool]:
    """Returns the same as `locate_spool`."""

# A program's arguments, and its environment as NAME=VALUE.
Command = tuple[list[bytes], list[bytes]]

def exit_recorded(
    exit: Callable[..., Any],
    final_writes: list[tuple[bytes, int, Command]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Ends the spools that this child writes for its ancestors, and calls `exit`. No other Python
    code runs meanwhile. Each final_write has the name of a spool, the pid of that recording's
    owner, and a command to start if the owner has left. That gets GILMON_SPOOL_FOLDER."""

def wall_offset() -> int:
    """How far Unix time is ahead of the monotonic clock now."""

def flush() -> None:
    """Returns once all that has happened so far is in the spools."""

def set_hang_after(nanoseconds: int) -> None: ...
def ticks() -> int: ...
def add_notes(lines: bytes) -> None: ...
def add_lasting_notes(lines: bytes) -> None:
    """They also begin every later spool file of this recording."""

def name_thread(tid: int, name: bytes, is_new: bool) -> None: ...
def mark(kind: int, value: int) -> None: ...
def mark_step(kind: int, value: int, number: int) -> None:
    """Also marks the thread's CPU time, and makes it the one that the sampler looks at. Only a
    process that can be attached to records the `number`."""

def mark_run_queue() -> None: ...
def call_timed(activity: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Marks the call as a span of this activity."""

def call_awaiting(
    find_pid: Callable[[Any], int], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Marks the call as a wait for the worker that `find_pid` gives for the first argument."""

def call_then(
    then: Callable[[Any], object], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Shows `then` the result of the call."""

def needs_gil(module: object) -> bool:
    """Whether a free-threaded build turns its GIL on for this module, if it is an extension."""

def as_method(function: Callable[..., Any]) -> Callable[..., Any]: ...
def call_before_fork(handler: Callable[[], None], /) -> None:
    """Python would swallow what a signal handler raises in a fork handler. This keeps it."""

def call_after_fork(handler: Callable[[], None], /) -> None:
    """The same, and has the main thread raise what was kept, once the fork has returned."""

def resend_after_fork() -> None:
    """A fork handler that sends any other thread what was kept."""

def add_resender(register: Callable[[], None], main_thread: int | None, /) -> None:
    """`register` adds `resend_after_fork` as a handler. Only the latest of them acts."""

def on_collection(phase: str, info: dict[str, int]) -> None: ...
def frozen_instances(kind: type) -> list[Any]:
    """Those that gc.freeze() has hidden, and perhaps others."""

def watch_asyncio(select: ModuleType, socket: ModuleType, run_once: CodeType) -> None:
    """Records the loops' turns until the recording ends. Raises RuntimeError if it cannot."""

def watch_uvloop(loop: ModuleType) -> None: ...
def start_calls() -> None: ...
def stop_calls() -> None: ...
def chain_profile_functions() -> None: ...
def unchain_profile_functions() -> None: ...
def on_python_enter(*event: object) -> None: ...
def on_python_leave(*event: object) -> None: ...
def on_call(*event: object) -> None: ...
def on_native_leave(*event: object) -> None: ...
def start_thread(name: str, function: Callable[[], None]) -> int:
    """Returns its id. It is a real thread, also under gevent, and starts with all signals
    blocked."""

def thread_ident() -> int:
    """What `threading.get_ident` gives unless gevent has replaced it."""

def sleep(seconds: float) -> None:
    """Without the GIL, and without switching to another greenlet. A signal ends it early."""

def start_profiler(
    prepare: Callable[[], object],
    enable: Callable[[], object],
    disable: Callable[[], object],
    op_limit: int,
    records_gpu: bool,
) -> None:
    """Starts torch.profiler behind csrc/hooks/op_gate.h. Raises RuntimeError if it cannot."""

def stop_profiler(disable: Callable[[], Any], export_path: str) -> bool:
    """False if none was running."""

def limit_ops(limit: int) -> None:
    """The profiler is muted while it has recorded so many ops in all."""

def ops_recorded() -> int: ...
def profiler_switches() -> list[int]:
    """The ticks at which it was muted, heard again, was muted, and so on."""

class Channel:
    """csrc/channel.h describes it."""

    def __init__(self, runs_users_code: bool, /) -> None: ...
    def wake(self) -> None: ...
    def wait(self, seconds: float, /) -> None: ...

class HiddenChild:
    """csrc/os/hidden_child.h describes it."""

    def start(self, command: Command, output: int, /) -> int: ...
    def is_running(self) -> bool: ...

def start_tally(tid: int, threshold_ns: int, long_wait: Channel) -> None: ...
def take_tally() -> tuple[dict[str, int], dict[str, int], int]:
    """The watched thread's totals and all threads' since the last call, and the events dropped."""

class ThreadTotals(TypedDict):
    tid: int  # Zero for a row of several ended threads.
    name: bytes
    threads: int
    is_victim: bool
    totals: dict[str, int]
    ended_waits: list[int]  # Up to each of WAIT_BOUNDS_US, and then the rest.

class HolderRow(TypedDict):
    """As in csrc/output/holder_totals.h."""

    name: bytes
    tids: list[int]
    stack: bytes
    native: list[tuple[bytes, bytes, bool, bytes]]  # Function, library, is the interpreter's, path.
    syscall: str
    kind: int
    signs: int
    followed: int
    stayed: int
    caused_ns: int
    held_ns: int
    max_hold_ns: int
    holds: int

WAIT_BOUNDS_US: list[int]

def read_totals() -> tuple[list[ThreadTotals], list[HolderRow], int]:
    """The threads since the start, with the watched one first; the holders since the last call;
    and the events dropped."""

def take_long_wait() -> bool:
    """Whether a wait has passed the threshold since the last call."""

def stop_tally() -> None: ...
def start_feed(listener_tid: int, ready: Channel) -> None: ...
def take_feed(listener_tid: int, last: bool) -> tuple[bytes, int]:
    """Records of (Unix ns, tid, kind) as "qII", and the events dropped so far."""

def open_attach_server(address: bytes, preamble: bytes) -> None:
    """Listens as csrc/attach/server.h describes, until each call has had its
    `close_attach_server`. Raises RuntimeError if it cannot."""

def set_attach_preamble(preamble: bytes) -> None: ...
def close_attach_server() -> None: ...
def interpreter_address() -> int:
    """Some address in the file that has this interpreter's code."""

class OutsideRecorder:
    """csrc/attach/outside_recorder.h describes it. It stops when it is freed."""

    def __init__(
        self, pid: int, memory: int, shift: int, is_nested: bool, has_our_libc: bool, /
    ) -> None: ...
    def open_spool(self, path: bytes, preamble: bytes, /) -> None: ...
    def close_spool(self, path: bytes, /) -> None: ...
    def was_running(self) -> bool: ...
    def has_ended(self) -> bool: ...
    def switch_interval_ns(self) -> int: ...
    def argument(self, function: str, name: str, /) -> int | None: ...
