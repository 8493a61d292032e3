"""What a rank's trace reduces to: all that a report needs of it. Times are nanoseconds."""

from typing import Literal

from msgspec import Struct

from gilmon.model import Process, ProcessFacts
from gilmon.sites import Frame, Site

CONTENDED_SHARE = 0.02
CONTENDED_AT_ONCE_NS = 20_000_000
# A collection that takes this long does so for the size of the heap, unless finalizers are slow.
LONG_COLLECTION_NS = 3_000_000
# `work` is another thread's or a worker's, through a queue, an event, a future or a join.
Awaited = Literal["lock", "work", "callback", "asleep"]
LagKind = Literal["callback", "gil", "gc", "run_queue"]


# Tells one recording of a process from any other: its name, the pid and its start.
Identity = tuple[str, int, int]


def identity_of(process: Process) -> Identity:
    return process.facts.recording, process.facts.pid, process.start


class Window(Struct, frozen=True):
    """A part of a job. Each range leaves out its second number, and None leaves an end open."""

    steps: tuple[int | None, int | None]
    seconds: tuple[float | None, float | None]
    # For each of the job's ranks, the time on its clock from which the seconds count.
    origins: dict[Identity, int]


class Selection(Struct, frozen=True):
    """Whose waits count, and when."""

    victim: str | None = None
    workers: bool = False
    window: Window | None = None


class ThreadSummary(Struct, gc=False):
    tid: int
    name: str
    is_victim: bool
    life_ns: int
    held_ns: int
    waited_ns: int
    # The part of the wait in which some thread held the GIL.
    kept_waiting_ns: int
    longest_kept_ns: int
    acquisitions: int
    waits: int
    max_wait_ns: int
    run_queue_ns: int
    cpu_ns: int
    # As a victim: the waits of the threads on which it was blocked, and so on as for its own.
    indirect_ns: int
    indirect_kept_ns: int
    longest_indirect_ns: int
    # It works only while another victim sleeps in a call to it, so its life is that one's.
    is_stand_in: bool = False
    # It stands for the threads that train together, and the others' waits matter too.
    has_company: bool = False
    # What its holds cost the victims, of both kinds of wait.
    caused_ns: int = 0
    # It runs the event loop of a program that has no steps.
    serves: bool = False

    @property
    def kept_ns(self) -> int:
        return self.kept_waiting_ns + self.indirect_kept_ns

    @property
    def is_contended(self) -> bool:
        longest_ns = max(self.longest_kept_ns, self.longest_indirect_ns)
        return (
            longest_ns >= CONTENDED_AT_ONCE_NS or self.kept_ns >= CONTENDED_SHARE * self.life_ns > 0
        )

    @property
    def lost_ns(self) -> int:
        return self.waited_ns + self.indirect_ns


class ProcessSummary(Struct):
    facts: ProcessFacts
    start: int
    end: int
    threads: list[ThreadSummary]
    own_work_ns: int
    # The victims as the shares count them: the threads that train together are one.
    victims: list[ThreadSummary]
    # Less gilmon's own work in it.
    start_up_ns: int = 0
    full_collections: int = 0
    # The gaps in the recording, also those in start-up, which may have hidden its end.
    unrecorded_ns: int = 0

    @property
    def counted_ns(self) -> int:
        left_out_ns = self.own_work_ns + self.start_up_ns + self.unrecorded_ns
        return max(self.end - self.start - left_out_ns, 1)

    @property
    def worker(self) -> str:
        return self.facts.name if self.facts.is_worker else ""


class Detour(Struct, gc=False):
    """How a holder's indirect wait reached the victims. Threads go from the holder's end."""

    via: list[str]
    # Of the costliest route: its threads, and the number of the place where the victim was blocked.
    chain: list[str]
    is_inferred: bool
    place: int


class Part(Struct, gc=False):
    """One kind of work in a holder's row."""

    site: Site
    cost_ns: float
    held_ns: float
    max_hold_ns: float
    holds: int
    # The victims' waits that it prolonged, and how many of them lasted just one switch interval.
    waits: int
    waits_of_one_interval: int
    # Of its cost: in holds that someone waited through for a whole switch interval, in calls that
    # only ask whether something has happened, and in those or on lines that only branch.
    whole_intervals_ns: float
    checking_ns: float
    testing_ns: float


class Holder(Struct, gc=False):
    pid: int
    # The name of its process, if that is a worker.
    worker: str
    thread: str
    threads: int
    parts: list[Part]  # The costliest first, and not all.
    caused_ns: float
    indirect_ns: float
    detour: Detour | None
    held_ns: float
    max_hold_ns: float
    holds: int

    @property
    def site(self) -> Site:
        return self.parts[0].site

    @property
    def cost_ns(self) -> float:
        return self.caused_ns + self.indirect_ns


class BlockedPlace(Struct, gc=False):
    worker: str
    thread: str
    stack: tuple[Frame, ...]
    blocked_ns: float
    woken_by: str | None
    on: Awaited
    indirect_ns: float
    # In a job's totals: the rank that was blocked there for most of its time, and that share.
    rank: int | None = None
    share: float = 0


class TimeSpent(Struct, gc=False):
    running: float = 0
    gil: float = 0
    indirect: float = 0
    run_queue: float = 0
    blocked: float = 0

    @property
    def total(self) -> float:
        return self.running + self.gil + self.indirect + self.run_queue + self.blocked


class Pool(Struct):
    name: str
    threads: int
    at_once: int
    # While it lived, by any thread.
    gil_busy_share: float
    held_ns: float
    stages: list[tuple[str, float]]
    useful_threads: int
    limit: Literal["gil", "cores"]
    # Whether the victims regularly wait for its work.
    supplies: bool


class StarvedThread(Struct):
    thread: str
    # How much of its time the victims kept it waiting, and where, if most of that is one line.
    share: float
    site: Site | None


class Helper(Struct, gc=False):
    """The threads of one role that are not victims, during the steps."""

    role: str
    is_in_worker: bool
    cores: float
    # Whether the trainer regularly waits for it.
    is_needed: bool
    # How much of the time it works, if the trainer regularly wakes it and so may come to await it.
    driven_share: float
    # The cores that it would use if it never waited for the GIL.
    unhindered_cores: float = 0


class Pace(Struct, gc=False):
    """What the victims would still have to wait for if no thread waited for the GIL."""

    thread: str
    # The waits on their paths that are not counted for that reason.
    excused_ns: float
    # How much of the counted wait would not be gained either.
    absorbed_ns: float
    # The same if the threads that wait for input are busy then, and not idle.
    possible_thread: str
    perhaps_absorbed_ns: float


class LagCause(Struct, gc=False):
    kind: LagKind
    thread: str
    site: Site
    lag_ns: float
    # The most of that in one freeze, and the freezes in which it had a part.
    longest_ns: float
    freezes: int
    # The wait that it adds to requests, if one comes in every nanosecond.
    harm: float
    keeps_gil: bool


class Loop(Struct):
    pid: int
    worker: str
    thread: str
    # Whether it is the program's main work, and not a library's or one used in passing.
    serves: bool
    ran_ns: int
    freezes: int
    longest_ns: int
    lag_ns: dict[LagKind, float]
    causes: list[LagCause]  # The most harmful first, and not all.

    @property
    def frozen_ns(self) -> float:
        return sum(self.lag_ns.values())

    @property
    def harm(self) -> float:
        return sum(cause.harm for cause in self.causes)


class FlameFrame(Struct, frozen=True, gc=False):
    """`other` stands for the stacks that are too minor to keep, and `gc` has its generation for a
    name."""

    kind: Literal["thread", "user", "library", "native", "gc", "other", "unknown"]
    name: str = ""
    place: str = ""


class Flame(Struct):
    frames: list[FlameFrame]
    # Indexes into `frames` from the thread inwards, with the wait caused there.
    paths: list[tuple[list[int], float]]


class WaitSite(Struct, gc=False):
    worker: str
    thread: str
    stack: tuple[Frame, ...]
    after_op: str
    waits: int
    waited_ns: int
    spinning_ns: int = 0


class StopRequest(Struct):
    """Stops of the world, and how long they waited for laggards."""

    thread: str
    stack: tuple[Frame, ...]
    is_collection: bool
    waited_ns: int


class OpCost(Struct, gc=False):
    name: str
    is_region: bool
    calls: int
    work_ns: int
    wait_ns: int


class GpuIdle(Struct):
    span_ns: int
    idle_ns: int
    during_wait_ns: int
    by_holder: list[tuple[int, float]]


class StepFigures(Struct):
    """Columns with one row a step."""

    number: list[int] = []
    duration: list[int] = []
    gil_wait: list[int] = []
    indirect: list[int] = []
    running: list[int] = []
    run_queue: list[int] = []
    data: list[int] = []
    gc: list[int] = []  # The stepping thread's own collections.
    # Rows of (step, holder, wait caused) for the holders that mattered in each step.
    caused: tuple[list[int], list[int], list[int]] = ([], [], [])
    # By step number, the profiler's own work since the step before, where it is noticeable.
    pauses: dict[int, int] = {}
    # By row, the number of the place at which the step was blocked longest, where it is noticeable.
    blocked_at: dict[int, int] = {}
    # How many of the steps torch.profiler recorded.
    profiled: int = 0
    # Whether most of `gc` is in long collections of old objects. The others are as in a `Thread`.
    walks_the_heap: bool = False
    finalizer: Frame | None = None
    collects_at: Frame | None = None

    @property
    def lost(self) -> list[int]:
        return [own + other for own, other in zip(self.gil_wait, self.indirect, strict=True)]


class Syncs(Struct):
    """Columns, one row for each step that has collectives, by one way of seeing them."""

    step: list[int] = []
    inside: list[int] = []  # Time in collectives.
    end: list[int] = []  # When the last one ended.
    # What the training threads lost since the previous row's end.
    gil: list[int] = []
    gc: list[int] = []
    data: list[int] = []
    cpu: list[int] = []


class SyncEnds(Struct):
    """When each step's last collective ended, by one way of seeing them. Start-up counts too."""

    step: list[int]
    end: list[int]


class Ending(Struct):
    """How far a rank got after its last step."""

    idle_ns: int = 0
    in_collectives_ns: int = 0
    reached_collective: bool = False
    collective: str = ""
    stack: tuple[Frame, ...] = ()
    # The rank went on after the window that is reported.
    is_cut_off: bool = False


class StartUp(Struct):
    lost_ns: int
    is_contended: bool
    worst: Holder | None
    # The steps that belong here wholly: number, duration, and own and indirect wait.
    steps: list[tuple[int, int, int, int]]
    longest_freeze_ns: int


class RankSummary(Struct):
    rank: int | None
    world_size: int | None
    processes: list[ProcessSummary]
    holders: list[Holder]
    wait_sites: list[WaitSite]
    # (holding thread, waiting thread, wait caused), for all threads.
    blocking: list[tuple[str, str, float]]
    flames: list[Flame]  # One for each process.
    ops: list[OpCost]
    gpu: GpuIdle | None
    steps: StepFigures
    torch_syncs: Syncs
    own_syncs: Syncs
    ending: Ending
    time: TimeSpent
    places: dict[int, BlockedPlace]  # By number, longest first.
    pools: list[Pool]
    starved: StarvedThread | None
    pace: Pace
    helpers: list[Helper]
    start_up: StartUp | None = None
    sync_ends: list[SyncEnds] = []
    stop_request: StopRequest | None = None
    loops: list[Loop] = []
    # Of the whole recording, also in a window.
    identity: Identity = ("", 0, 0)
    recorded_until: int = 0

    @property
    def main(self) -> ProcessSummary:
        return self.processes[0]

    @property
    def has_ended_well(self) -> bool:
        return self.main.facts.complete and not self.main.facts.error
