"""The arguments of gilmon's own events in a trace. Stored data: change only by adding."""

import msgspec
from msgspec import Struct

from gilmon.model import Cause, Frame, NativeFrame, Natural, Process, ProcessFacts, Site, Thread


class SliceArgs(Struct, gc=False):
    tid: Natural = 0
    holds: Natural = 1
    held_ns: Natural | None = None
    # For each piece of a contended hold: its start after the hold's, its length, the time held
    # in it, and its site.
    blame: str = ""
    # A wait's site, an activity's kind or a step's number.
    label: Natural = 0
    run_queue_ns: Natural = 0


class StoredSite(Struct, omit_defaults=True):
    stack: list[Natural] = []  # Indexes into `frames`.
    native: list[Natural] = []
    cause: Cause = "unknown"
    syscall: str | None = None
    generation: int | None = None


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
    def of(cls, process: Process, rows: list[int], version: int, origin: int) -> "StoredProcess":
        frames: dict[Frame, int] = {}
        native: dict[NativeFrame, int] = {}
        sites = [
            StoredSite(
                [frames.setdefault(frame, len(frames)) for frame in site.stack],
                [native.setdefault(frame, len(native)) for frame in site.native],
                site.cause,
                site.syscall,
                site.generation,
            )
            for site in process.sites
        ]
        threads = _shifted(process.threads, -origin)
        duration = process.end - origin
        return cls(version, process.facts, duration, threads, rows, [*frames], [*native], sites)

    def restore_sites(self) -> list[Site]:
        return [
            Site(
                tuple(self.frames[index] for index in site.stack),
                tuple(self.native_frames[index] for index in site.native),
                site.cause,
                site.syscall,
                site.generation,
            )
            for site in self.sites
        ] or [Site()]

    def restore_threads(self, origin: int) -> list[Thread]:
        return _shifted(self.threads, origin)


def _shifted(threads: list[Thread], by: int) -> list[Thread]:
    return [msgspec.structs.replace(t, start=t.start + by, end=t.end + by) for t in threads]
