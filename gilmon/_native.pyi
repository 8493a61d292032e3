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
    """Prints the error as the interpreter does: through sys.excepthook, setting sys.last_value."""

def capabilities() -> Capabilities: ...
def open_spool(
    path: bytes,
    preamble: bytes,
    size_limit: int,
    rolls: bool,
    refuge: bytes,
    manifest: bytes,
    owner: int,
) -> None:
    """Opens a spool, whose name from then on is `path`. csrc/output/spool_file.h explains the last
    three arguments."""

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
    code runs meanwhile. Each of `final_writes` has the name of a spool, the pid of that recording's
    owner, and a command to start if the owner has left. The command finds the spool's folder in
    GILMON_SPOOL_FOLDER."""

def wall_offset() -> int:
    """Returns how far Unix time is ahead of the monotonic clock now."""

def flush() -> None:
    """Returns once all that has happened so far is in the spools."""

def set_hang_after(nanoseconds: int) -> None: ...
def ticks() -> int: ...
def add_notes(lines: bytes) -> None: ...
def add_lasting_notes(lines: bytes) -> None:
    """Adds notes that also begin every later spool file of this recording."""

def name_thread(tid: int, name: bytes, is_new: bool) -> None: ...
def mark(kind: int, value: int) -> None: ...
def mark_step(optimizer: object, forward_ops: int, /) -> int | None:
    """Marks a step and the CPU time, and makes this the thread that the sampler looks at.

    Returns a number for the optimizer, or None if that is None. `forward_ops` is any count that
    goes up in each forward pass.
    """

def mark_run_queue() -> None: ...
def call_timed(activity: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Marks the call as a span of this activity."""

def call_awaiting(
    find_pid: Callable[[Any], int], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Marks the call as a wait for the worker that `find_pid` gives for the first argument."""

def call_after(
    before: Callable[..., object], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `before(*args)`, and then the function."""

def call_then(
    then: Callable[[Any], object], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function`, and passes its result to `then` before returning it."""

def needs_gil(module: object) -> bool:
    """Returns whether a free-threaded build turns its GIL on for this module, if an extension."""

def as_method(function: Callable[..., Any]) -> Callable[..., Any]: ...
def call_before_fork(handler: Callable[[], None], /) -> None:
    """Calls a fork handler, and keeps what a signal handler raises in it. Python would swallow that
    exception."""

def call_after_fork(handler: Callable[[], None], /) -> None:
    """Does the same as `call_before_fork`, and has the main thread raise the exception that was
    kept, once the fork has returned."""

def resend_after_fork() -> None:
    """Runs as a fork handler, and sends the kept exception to a thread other than the main one."""

def add_resender(register: Callable[[], None], main_thread: int | None, /) -> None:
    """Calls `register`, which adds `resend_after_fork` as a handler. Only the latest one acts."""

def on_collection(phase: str, info: dict[str, int]) -> None: ...
def frozen_instances(kind: type) -> list[Any]:
    """Returns the instances of `kind` that gc.freeze() has hidden, and perhaps others."""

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
    """Starts a thread and returns its id. It is a real thread, also under gevent, and starts with
    all signals blocked."""

def thread_ident() -> int:
    """Returns what `threading.get_ident` gives unless gevent has replaced it."""

def sleep(seconds: float) -> None:
    """Sleeps without the GIL and without switching to another greenlet. A signal ends it early."""

def start_profiler(
    prepare: Callable[[], object],
    enable: Callable[[], object],
    disable: Callable[[], object],
    op_limit: int,
) -> None:
    """Starts torch.profiler behind csrc/hooks/op_gate.h. Raises RuntimeError if it cannot."""

def stop_profiler(disable: Callable[[], Any], export_path: str) -> bool:
    """Stops the profiler and exports its events. Returns False if none was running."""

def limit_ops(limit: int) -> None:
    """Sets the limit: the profiler is muted while it has recorded this many ops in all."""

def ops_recorded() -> int: ...
def profiler_switches() -> list[int]:
    """Returns the ticks at which the profiler was muted, unmuted, muted again, and so on."""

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
    """Returns the watched thread's totals and all threads' totals since the last call, and the
    number of events dropped."""

class ThreadTotals(TypedDict):
    tid: int  # This is zero for a row of several ended threads.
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
    columns: list[int]  # These are as in a spool's note `columns`, if they are known.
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
    """Returns the threads' totals since the start, with the watched thread first; the holders since
    the last call; and the number of events dropped."""

def take_long_wait() -> int:
    """Returns the longest wait that has passed the threshold since the last call, or zero."""

def set_probe(tid: int) -> None: ...
def watch_holds() -> list[tuple[int, int, int]]:
    """Blocks until the probe is zero. Returns, for each thread's longest hold, its tid, the least
    that it took, and a Unix time in it."""

def stop_tally() -> None: ...
def start_survey() -> None:
    """Starts a second tally, which watches the calling thread."""

def end_survey() -> tuple[list[ThreadTotals], list[HolderRow], int]:
    """Returns what `read_totals` would, but no native stacks."""

def start_parking() -> None:
    """csrc/hooks/parking.h describes this and the next four."""

def stop_parking() -> None: ...
def choose_parked(suspects: list[int], idle: list[int]) -> None: ...
def keep_parked(nanoseconds: int) -> int: ...
def rests_of(tid: int) -> int: ...
def device_progress() -> tuple[int, int, int]:
    """Returns the launches so far, and how often a thread has kept in step with the GPU."""

def start_feed(listener_tid: int, ready: Channel) -> None: ...
def take_feed(listener_tid: int, last: bool) -> tuple[bytes, int]:
    """Returns records of (Unix ns, tid, kind) as "qII", and the number of events dropped so far."""

def open_attach_server(address: bytes, preamble: bytes) -> None:
    """Listens as csrc/attach/server.h describes, until each call has had its `close_attach_server`.
    Raises RuntimeError if it cannot."""

def set_attach_preamble(preamble: bytes) -> None: ...
def close_attach_server() -> None: ...
def interpreter_address() -> int:
    """Returns some address in the file that has this interpreter's code."""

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
