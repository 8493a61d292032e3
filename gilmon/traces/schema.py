"""Defines the arguments of gilmon's own events in a trace.

Existing files hold this data, so change it only by adding to it.
"""

from msgspec import Struct
from msgspec.structs import astuple, replace

from gilmon.blame.names import readable
from gilmon.model import Natural, Process, ProcessFacts, Thread
from gilmon.sites import Cause, Frame, Manner, NativeFrame, Role, Site
from gilmon.traces.events import FORMAT_VERSION

# A slice of folded waits lists these numbers for each row of the model's two folded tables.
FOLDED_WAIT_COLUMNS = ("site", "count", "waited", "longest", "longest_kept", "of_one_interval")
FOLDED_BLAME_COLUMNS = (
    "holder", "site", "caused", "holds", "longest", "waits", "waits_of_one_interval",
)  # fmt: skip
# The slice of a freeze lists these numbers for each site.
FREEZE_COLUMNS = ("site", "seen", "held")


class SliceArgs(Struct, gc=False):
    tid: Natural = 0
    holds: Natural = 1
    held_ns: Natural | None = None
    # For each piece of a contended hold, `blame` lists its start after the hold's start, its
    # length, the time held in it, and its site. For folded waits, `blame` and `sites` list the
    # columns that are named above.
    blame: str = ""
    sites: str = ""
    # The label is a wait's site, an activity's kind or a step's number.
    label: Natural = 0
    run_queue_ns: Natural = 0
    cpu_ns: Natural = 0


class BlockArgs(Struct, gc=False):
    tid: Natural = 0
    label: Natural = 0  # The label is the block's site.
    kind: Natural = 0
    waker: Natural | None = None
    lag_ns: Natural = 0
    # These two are set only if the slice stands for folded blocks.
    blocks: Natural = 0
    blocked_ns: Natural = 0


class StoredSite(Struct, omit_defaults=True):
    stack: list[Natural] = []  # These are indexes into the process's `frames`.
    native: list[Natural] = []
    cause: Cause = "unknown"
    syscall: str | None = None
    generation: int | None = None
    is_faulting: bool = False
    is_finalizing: bool = False
    hides_entry: bool = False
    call: str | None = None
    pause: Role | Manner | None = None


class StoredProcess(Struct):
    """Its times count from the event's own `ts`, so a tool that shifts events shifts them too."""

    format: int
    facts: ProcessFacts
    duration_ns: Natural
    threads: list[Thread]
    rows: list[int]  # This has the tid of each thread's GIL row.
    frames: list[Frame]
    native_frames: list[NativeFrame]
    sites: list[StoredSite]

    @classmethod
    def of(cls, process: Process, rows: list[int]) -> "StoredProcess":
        frames: dict[Frame, int] = {}
        native: dict[NativeFrame, int] = {}
        sites = [
            StoredSite(
                [frames.setdefault(frame, len(frames)) for frame in site.stack],
                [native.setdefault(frame, len(native)) for frame in site.native],
                *astuple(site)[2:],
            )
            for site in process.sites
        ]
        threads = [thread.shifted(-process.start) for thread in process.threads]
        duration = process.end - process.start
        return cls(
            FORMAT_VERSION, process.facts, duration, threads, rows, [*frames], [*native], sites
        )

    def restore_sites(self) -> list[Site]:
        # gilmon 0.1 left Rust's names mangled.
        native = [replace(f, function=readable(f.function)) for f in self.native_frames]
        return [
            Site(
                tuple(self.frames[index] for index in site.stack),
                tuple(native[index] for index in site.native),
                *astuple(site)[2:],
            )
            for site in self.sites
        ] or [Site()]
