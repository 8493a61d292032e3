"""What a rank's trace reduces to: all that a report needs of it. Times are nanoseconds."""

import enum
from typing import Literal

from msgspec import Struct

from gilmon.analysis.roles import thread_role
from gilmon.analysis.rows import Fix
from gilmon.model import Process, ProcessFacts, Work
from gilmon.sites import Frame, Site

# So many of a rank's fixes have figures for each step, and the rest have theirs together.
FIXES_BY_STEP = 8
# This stands for the waits that have no cause at all.
NO_FIX = FIXES_BY_STEP + 1
LagKind = Literal["callback", "gil", "gc", "run_queue"]
PoolLimit = Literal["gil", "cores", "trainer"]
# The name of a recording, a pid and a start tell one recorded process from any other.
Identity = tuple[str, int, int]


class Exposure(enum.IntEnum):
    """What a GPU made of a stall. In a job without one, every stall is bare."""

    BARE = 0
    HIDDEN = 1
    UNKNOWN = 2


def identity_of(process: Process) -> Identity:
    return process.facts.recording, process.facts.pid, process.start


class Window(Struct, frozen=True):
    """A part of a job. Each range leaves out its second number, and None leaves an end open. The
    seconds count from each rank's origin, which is on its own clock."""

    steps: tuple[int | None, int | None]
    seconds: tuple[float | None, float | None]
    origins: dict[Identity, int]


class Selection(Struct, frozen=True):
    """Whose waits count, and when."""

    victim: str | None = None
    workers: bool = False
    window: Window | None = None


class Pace(Struct, gc=False):
    """A thread sleeps until ticks that are a period apart."""

    period_ns: int
    # Its sleeps made up for this much. It is negative where a missed tick cost more than a wait.
    absorbed_ns: float


class ThreadSummary(Struct, gc=False):
    tid: int
    name: str
    is_victim: bool
    # It runs the event loop of a program that has no steps.
    serves: bool
    life_ns: int
    cpu_ns: int
    run_queue_ns: int
    held_ns: int
    acquisitions: int
    waited_ns: int
    waits: int
    max_wait_ns: int
    indirect_ns: int
    # These are its delays, and the part of them that it was queued behind a holder.
    delay_ns: int
    behind_ns: int
    # These count all three. A wait is `kept` for as long as it has a cause.
    kept_ns: int
    longest_kept_ns: int
    caused_ns: int
    # It works only while another victim sleeps in a call to it, so its life is that one's.
    is_stand_in: bool = False
    # It stands for the threads that train together, and the others' waits matter too.
    has_company: bool = False
    # It stands for those that step, so what it lost is what the steps would gain.
    steps: bool = False
    pace: Pace | None = None
    # A GPU worked through the first part of its holdups, and may have through the second.
    hidden_ns: int = 0
    perhaps_hidden_ns: int = 0

    @property
    def held_up_ns(self) -> int:
        return self.waited_ns + self.indirect_ns + self.delay_ns


class ProcessSummary(Struct):
    facts: ProcessFacts
    start: int
    end: int
    threads: list[ThreadSummary]
    # The threads that train together are one victim.
    victims: list[ThreadSummary]
    full_collections: int
    # These four are left out of all other figures, and do not overlap.
    own_work_ns: int
    unrecorded_ns: int
    start_up_ns: int = 0
    trials_ns: int = 0

    @property
    def counted_ns(self) -> int:
        left_out_ns = self.own_work_ns + self.start_up_ns + self.unrecorded_ns + self.trials_ns
        return max(self.end - self.start - left_out_ns, 1)

    @property
    def worker(self) -> str:
        return self.facts.worker


class Chain(Struct, gc=False):
    """How a holder's indirect wait reached the victims. Threads go from the holder's end."""

    via: list[str]
    # These are of the costliest route, which ends where a victim was blocked.
    threads: list[str]
    is_inferred: bool
    is_suspected: bool
    place: int


class Part(Struct, gc=False):
    """One kind of work in a holder's row."""

    site: Site
    cost_ns: float
    held_ns: float
    max_hold_ns: float
    holds: int
    # So many of the holds ended just when someone had waited for one switch interval.
    forced_out: float
    # These parts of its cost are in holds that someone waited through for a whole interval, in
    # calls that only ask whether something has happened, and in those or on lines that only branch.
    whole_intervals_ns: float
    checking_ns: float
    testing_ns: float
    # And this part is in holds that were themselves waits for the GPU.
    on_device_ns: float = 0


class Holder(Struct, gc=False, eq=False, kw_only=True):
    """Threads of one role at one place. It has its costliest parts, and those first."""

    pid: int
    worker: str
    thread: str
    threads: int
    kind: int
    parts: list[Part]
    cost_ns: float
    held_ns: float
    max_hold_ns: float
    holds: int
    # The first part of its cost came through other threads, and the second was delays.
    indirect_ns: float = 0
    delay_ns: float = 0
    # A GPU worked through this part of it.
    hidden_ns: float = 0
    # For at least this share of its holds, it had lost its core.
    queued_share: float = 0
    chain: Chain | None = None
    # The rank's holders that have the same fix have the same number, and the costliest fix has 0.
    fix: Fix = Fix()
    fix_number: int = 0

    @property
    def site(self) -> Site:
        return self.parts[0].site

    @property
    def direct_ns(self) -> float:
        return max(self.cost_ns - self.indirect_ns - self.delay_ns, 0)

    @property
    def fix_key(self) -> object:
        """Holders go with one fix if this is equal, also on different ranks."""
        who = thread_role(self.worker), thread_role(self.thread)
        return (who, self.fix.file, self.fix.function) if self.fix.function else self


class LagCause(Holder, kw_only=True):
    """A cause of an event loop's freezes. Its part in one freeze counts as one hold."""

    lag_kind: LagKind
    keeps_gil: bool
    # It adds this much wait to requests, if one comes in every nanosecond.
    harm: float


class Loop(Struct):
    pid: int
    worker: str
    thread: str
    # It is the program's main work, and not a library's or one used in passing.
    serves: bool
    ran_ns: int
    freezes: int
    longest_ns: int
    frozen_ns: float
    lag_ns: dict[LagKind, float]
    # It has the most harmful causes, and their total harm.
    causes: list[LagCause]
    harm: float


class BlockedPlace(Struct, gc=False):
    worker: str
    thread: str
    stack: tuple[Frame, ...]
    kind: int
    woken_by: str | None
    blocked_ns: float
    indirect_ns: float
    # The threads that it waited for were mostly seen at this.
    work: Work | None = None
    # In a job's totals, this rank was blocked there for the largest share of its time.
    rank: int | None = None
    share: float = 0


class TimeSpent(Struct, gc=False):
    running: float = 0
    gil: float = 0
    indirect: float = 0
    run_queue: float = 0
    # This is on anything but a GPU.
    blocked: float = 0
    device: float = 0

    @property
    def total(self) -> float:
        return self.running + self.gil + self.indirect + self.run_queue + self.blocked + self.device


class Pool(Struct):
    name: str
    threads: int
    at_once: int
    # Some thread held the GIL for this share of the pool's life.
    gil_busy_share: float
    held_ns: float
    stages: list[tuple[str, float]]
    useful_threads: int
    limit: PoolLimit
    # The victims regularly wait for its work.
    supplies: bool


class StarvedThread(Struct):
    """The victims kept it waiting for this share of its time, and mostly at this site."""

    thread: str
    share: float
    site: Site | None


class Workload(Struct, gc=False):
    """The threads of one role that are not victims, during the steps."""

    role: str
    is_in_worker: bool
    # The trainer regularly waits for them.
    is_needed: bool
    # They use so many cores, and would use so many if they never had to wait.
    cores: float
    unhindered_cores: float
    # If the trainer regularly wakes or awaits them, they work for this share of the time.
    driven_share: float


class Slack(Struct, gc=False):
    """What the victims would still have to wait for if no thread waited for the GIL."""

    # This thread would absorb the waits on the path that therefore do not count, and some own ones.
    thread: str
    uncounted_ns: float
    absorbed_ns: float
    # The next may set the pace too, and then this much of all the counted waits would be absorbed.
    possible_thread: str
    possible_thread_listens: bool
    perhaps_absorbed_ns: float
    # This much of the waits counts only if a suspicion is right.
    suspected_ns: float = 0


class WaitSite(Struct, gc=False):
    worker: str
    thread: str
    stack: tuple[Frame, ...]
    after_op: str
    waits: int
    waited_ns: int
    spinning_ns: int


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
    # The indexes are into the rank's holders or, in a job's total, into its culprits.
    by_holder: list[tuple[int, float]]


class StepFigures(Struct):
    """Its lists have one row a step. `gc` is the training threads' own collections."""

    number: list[int] = []
    duration: list[int] = []
    gil_wait: list[int] = []
    indirect: list[int] = []
    delay: list[int] = []
    # torch.profiler made it this much longer.
    profiling: list[int] = []
    running: list[int] = []
    run_queue: list[int] = []
    data: list[int] = []
    gc: list[int] = []
    device: list[int] = []
    # Its rows have the row of a step, a fix up to NO_FIX, an `Exposure`, and the wait caused there.
    caused: tuple[list[int], list[int], list[int], list[int]] = ([], [], [], [])
    # The trainer waited for all of the GPU's work in so many steps, and a step's kernels take this.
    drained: int = 0
    kernels_ns: float = 0
    # By row, these have the holder that cost most and the place at which it was blocked longest.
    top_holder: dict[int, int] = {}
    blocked_at: dict[int, int] = {}
    # And this has where the trainer was most often seen at work in a slow step.
    ran_at: dict[int, tuple[Frame, ...]] = {}
    # By step number, this has gilmon's own work since the step before, where it is noticeable.
    own_work: dict[int, int] = {}
    # torch.profiler recorded so many of the steps.
    profiled: int = 0
    # These two are as in a `Thread`.
    finalizer: Frame | None = None
    collects_at: Frame | None = None

    @property
    def rows(self) -> list[tuple[int, int, int, int]]:
        return list(zip(self.number, self.duration, self.gil_wait, self.indirect, strict=True))


class Syncs(Struct):
    """Each step that has collectives has a row, with when they ended and the time inside them. The
    others have what the training threads lost since the row before."""

    step: list[int] = []
    end: list[int] = []
    inside: list[int] = []
    gil: list[int] = []
    gc: list[int] = []
    data: list[int] = []
    cpu: list[int] = []
    # They lost this in the rest of the step, which the other ranks notice only in the next.
    afterwards: list[int] = []


class Ending(Struct):
    """How far a rank got after its last step."""

    idle_ns: int = 0
    in_collectives_ns: int = 0
    reached_collective: bool = False
    collective: str = ""
    stack: tuple[Frame, ...] = ()
    # This is where it was seen most, and not last.
    seen_at: tuple[Frame, ...] = ()
    # The rank went on after the window that is reported.
    is_cut_off: bool = False


class StartUp(Struct):
    lost_ns: float
    is_contended: bool
    worst: Holder | None
    # These are the `rows` of the steps that belong here wholly.
    steps: list[tuple[int, int, int, int]]
    longest_freeze_ns: int


class RankSummary(Struct):
    rank: int | None
    world_size: int | None
    processes: list[ProcessSummary]
    holders: list[Holder]
    wait_sites: list[WaitSite]
    # These have the wait that each thread caused each other one, and the victims at each site.
    blocking: list[tuple[str, str, float]]
    stacks: list[tuple[str, Site | None, float]]
    ops: list[OpCost]
    gpu: GpuIdle | None
    steps: StepFigures
    # The first is as torch saw them, and the second as gilmon's marks did.
    syncs: list[Syncs]
    ending: Ending
    time: TimeSpent
    places: dict[int, BlockedPlace]
    pools: list[Pool]
    starved: StarvedThread | None
    slack: Slack
    workloads: list[Workload]
    stop_request: StopRequest | None
    loops: list[Loop]
    # Where it has waited in several groups of ranks, these are its meetings with each.
    groups: list[tuple[list[int], Syncs]] = []
    start_up: StartUp | None = None
    # These are of the whole recording, also in a window.
    all_syncs: list[Syncs] = []
    identity: Identity = ("", 0, 0)
    recorded_until: int = 0

    @property
    def main(self) -> ProcessSummary:
        return self.processes[0]

    def top_holder(self, row: int) -> Holder | None:
        return self.holders[self.steps.top_holder[row]] if row in self.steps.top_holder else None

    @property
    def has_ended_well(self) -> bool:
        return self.main.facts.complete and not self.main.facts.error
