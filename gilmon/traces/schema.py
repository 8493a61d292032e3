"""The arguments of gilmon's own events in a trace. Stored data: change only by adding."""

from msgspec import Struct
from msgspec.structs import astuple, replace

from gilmon.blame.names import readable
from gilmon.model import Natural, Process, ProcessFacts, Thread
from gilmon.sites import Cause, Frame, Manner, NativeFrame, Role, Site
from gilmon.traces.events import FORMAT_VERSION

# The numbers that a slice of folded waits lists for each row of the model's two tables.
FOLDED_WAIT_COLUMNS = ("site", "count", "waited", "longest", "longest_kept", "of_one_interval")
FOLDED_BLAME_COLUMNS = (
    "holder", "site", "caused", "holds", "longest", "waits", "waits_of_one_interval",
)  # fmt: skip
# And those that a freeze lists for each site.
FREEZE_COLUMNS = ("site", "seen", "held")


class SliceArgs(Struct, gc=False):
    tid: Natural = 0
    holds: Natural = 1
    held_ns: Natural | None = None
    # For each piece of a contended hold: its start after the hold's, its length, the time held
    # in it, and its site. For folded waits, this and `sites` have the numbers listed above.
    blame: str = ""
    sites: str = ""
    # A wait's site, an activity's kind or a step's number.
    label: Natural = 0
    run_queue_ns: Natural = 0
    cpu_ns: Natural = 0


class BlockArgs(Struct, gc=False):
    tid: Natural = 0
    label: Natural = 0  # Its site.
    kind: Natural = 0
    waker: Natural | None = None
    lag_ns: Natural = 0
    # Only if it is folded.
    blocks: Natural = 0
    blocked_ns: Natural = 0


class StoredSite(Struct, omit_defaults=True):
    stack: list[Natural] = []  # Indexes into `frames`.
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
    """Times in here count from the event's own `ts`, so a tool that shifts events shifts them."""

    format: int
    facts: ProcessFacts
    duration_ns: Natural
    threads: list[Thread]
    rows: list[int]  # The tid of each thread's GIL row.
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
