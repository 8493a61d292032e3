"""Every guess that the analysis makes, each with its reason. All else is sums.

Where a guess moves a figure it does so along a `ramp`, so that no result jumps. What is merely too
small to mention is no guess, and is decided where it is said. A monitor uses this module inside the
traced program, so it must not load numpy.
"""

import re
from collections.abc import Sequence
from typing import Literal

from gilmon.sites import Frame, Site

_MS = 1_000_000


def ramp(value: float, low: float, high: float) -> float:
    """Rises evenly from 0 at `low` to 1 at `high`."""
    return min(max((value - low) / (high - low), 0), 1)


def is_most(part: float, whole: float) -> bool:
    """A thing of several parts is named after one that outweighs all the others together."""
    return bool(2 * part > whole)


# The verdict

# A smaller loss than the first is within the noise of timing any step. A loss up to the second is
# within it if the steps vary by as much.
CONTENDED_SHARE = 0.02
NOISIEST_SHARE = 0.05
# A user notices one stall this long.
LONG_STALL_NS = 20 * _MS
# Sampling misses moments here and there. Up to this share they are taken to be like the others.
NOTABLY_MISSED_SHARE = 0.1


def is_contention(lost_share: float, noise_share: float = 0) -> bool:
    return bool(lost_share >= min(max(noise_share, CONTENDED_SHARE), NOISIEST_SHARE))


# Threads that live for less of the run cost it little, so their loss is taken as a share of it.
BRIEF_ROLE_SHARE = 0.1


# Start-up

# Only a compiler or imports make a step this many times as slow as usual, and for this long.
START_UP_SLOWER = 10
LEAST_START_UP_NS = 100 * _MS
# A trial step before the set-up, or a compiler that starts over, delays one of these first steps.
EARLY_STEPS = 3
# Fewer steps do not show what is usual. A program that marks its own may mean few, uneven ones.
FEWEST_STEPS = 3
FEWEST_MARKED_STEPS = 5
# A loop that is used in passing, say to upload the results, runs for less of the program's time.
LASTING_LOOP_SHARE = 0.25
# A library's loop in the background turns less often than this.
BUSY_LOOP_TURNS = 100


# Blocks


def need_at(stack: Sequence[Frame]) -> Literal["turn", "result"] | None:
    """Tells what a thread that is blocked on a semaphore here needs, if that can be told.

    Queues, events, futures and joins wait in the standard library. A bare lock and a SimpleQueue
    both wait in their caller, on the same kind of semaphore, and no name there can be trusted. Only
    a `with` statement shows a lock, which narrows an estimate and never changes a verdict.
    """
    # A block has no stack if it was too brief to be sampled, as a turn at a lock usually is.
    if not stack:
        return "turn"
    frame = stack[0]
    if frame.in_library and frame.file.endswith("/concurrent/futures/thread.py"):
        return "result"
    if frame.in_library and frame.file_name == "threading.py":
        return "result" if frame.function in ("wait", "join", "_wait_for_tstate_lock") else "turn"
    is_librarys_lock = frame.in_library and frame.function in ("acquire", "__enter__")
    return "turn" if is_librarys_lock or frame.source.startswith("with ") else None


def awaits_a_queue(stack: Sequence[Frame]) -> bool:
    return any(
        frame.function in ("get", "_feed") and frame.in_library and "queue" in frame.file_name
        for frame in stack[:6]
    )


def awaits_data(stack: Sequence[Frame]) -> bool:
    """A thread that is blocked in a queue, or just inside an iterator, waits for its next item."""
    iterates = any(frame.function in ("__next__", "__iter__", "__anext__") for frame in stack[:6])
    return iterates or awaits_a_queue(stack)


def is_in_backward(stack: Sequence[Frame]) -> bool:
    return any("/torch/autograd/" in frame.file for frame in stack[:1])


def is_other_loader(stack: Sequence[Frame]) -> bool:
    """torch's DataLoader is timed by marks, and must not count twice."""
    is_torchs = any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in stack)
    return not is_torchs and any(awaits_data([frame]) for frame in stack)


# A thread supplies a place if the path comes to it in this share of the time blocked there.
SUPPLYING_SHARE = 0.5
# Three samples can fall into the briefest of rests, so this much of a thread's sleep is doubted.
CHANCE_SIGHTINGS_NS = 60 * _MS
# More native threads than this, all of one name, live for one call each and are no pool.
LARGEST_CALLBACK_POOL = 16
# A look at a sleeping thread stands for a long time. A window with fewer says nothing of sleep.
FEWEST_LOOKS = 4
# The kernel's figures for a thread are read this often, so a briefer one may lack them.
BRIEF_LIFE_NS = 500 * _MS
# However long a victim holds the GIL, it is taken to be open to blocks for this much of its time.
LEAST_REST_SHARE = 0.05


# Sleeps

# A thread that is away from the GIL for less is making a call that returns at once.
SHORTEST_SLEEP_NS = 200_000
# No two readings of a timer agree more closely than this.
LEAST_JITTER_NS = 10_000
# A tick or a channel is believed once it is this much likelier than chance, as a natural logarithm.
ENOUGH_EVIDENCE = 8
FEWEST_TICKS = 6
# At least this share of a loop's cycles end on time, or it has no tick to speak of.
ON_TIME_SHARE = 1 / 3
# And those cycles take this share of its time.
PACED_TIME_SHARE = 0.15
# Only a clock makes the middle half of the steps differ by less than this.
CLOCKWORK_SHARE = 0.005
# So few of the steps may be of another kind, such as an evaluation, and say nothing of the rest.
FEW_STEPS_SHARE = 0.15
# This bounds the time that a report takes for a program with thousands of threads.
MOST_THREADS_TIMED = 32
# A wake through the kernel, and perhaps through a library's own thread, takes between these times.
QUICKEST_WAKE_NS = 2_000
SLOWEST_WAKE_NS = 10 * _MS
# A thread that is ready to run gets its turn on a busy core within about this time.
TIME_SLICE_NS = 3 * _MS
# Once a channel is shown, any wake goes with it that chance makes so prompt this seldom.
RARE_CHANCE = 0.1
# With a channel, the chance of so prompt a wake has a beta distribution of this shape.
CHANNEL_SHAPE = 0.3
# A channel ends about one of these shares of the sleeps that are alike.
CHANNEL_SHARES = (0.25, 0.5, 0.75, 0.95)
# A reader's idle time is known if it was seen to sleep for input so often for each result it gave.
EXPLAINED_READS_SHARE = 0.9
# Sleeps within so many doublings of one length are judged together.
ALIKE_SLEEPS_OCTAVES = 2
# A thread that spends more of its sleep at channels is paced by its writers.
READING_SHARE = 0.5
# Two threads on one timer have both run by this long after it fires.
SAME_TICK_NS = 500_000
# Sleeps are a routine of the trainer's own if so many of the steps have the same number of them.
SAME_ROUTINE_SHARE = 0.9


def tick_jitter_ns(period_ns: float) -> float:
    """An event loop rounds its timeouts to a millisecond, and a busy host is later still."""
    return max(0.04 * period_ns, min(0.6 * _MS, 0.1 * period_ns))


def timer_jitter_ns(total_ns: float, count: int) -> float:
    """Fixed sleeps are never early, so a good part of their totals are close to the least."""
    return 0.005 * total_ns + (100_000 + 30_000 * count)


def is_asleep(off_cpu_share: float, seen_share: float) -> float:
    """Work without the GIL looks like sleep, and a busy host keeps a part of it off the CPU. So it
    takes sightings of the thread asleep, or else far more time off the CPU than a host takes."""
    return max(ramp(min(off_cpu_share, seen_share), 0.1, 0.2), ramp(off_cpu_share, 0.4, 0.6))


def suspicion(held_up_share: float) -> float:
    """Any thread waits for the GIL a little while the trainer is blocked."""
    return ramp(held_up_share, 0.1, 0.25)


# What a fix would gain


def dependence(share_of_steps: float) -> float:
    """Tells how sure it is that a quicker run would have to wait for the same wakes.

    A thread that keeps its own time, such as an evaluator, meets some steps by chance, and would
    meet a smaller share of quicker ones. It is no chance if it meets nearly all.
    """
    return ramp(share_of_steps, 0.5, 0.9)


def possibility(blocked_share: float) -> float:
    """Tells how possible that is at all. A thread that is hardly ever awaited is far ahead."""
    return ramp(blocked_share, 0.005, 0.05)


def credit(gained_share: float) -> float:
    """The replay is good to some percent of the waits on the path, so a smaller gain is noise."""
    return ramp(gained_share, 0.04, 0.08)


# A pipeline fills and drains in one of so many parts of its wakes, and in this many at the most.
PIPELINE_PARTS = 6
MOST_FILLING_WAKES = 64
# A wait outside the replayed time is taken to be like those inside if it is at most so much longer,
# and if all of them together are at most so much more.
ALIKE_FACTOR = 2

# A thread comes back from a wait to cold caches, which shows where stalled steps run for longer
# than calm ones. It takes five of each to show it in full. Any more than the last figure is taken
# for work that the stalled steps had to do anyway.
CALM_STEP_SHARE = 0.02
STALLED_STEP_SHARE = 0.25
STEPS_TO_COMPARE = 5
MOST_SLOWING = 0.1
# Calm steps and stalled ones differ if their means are so many standard errors apart.
STANDARD_ERRORS = 2

# torch.profiler takes about this long for an op, which is used if too few steps ran without it. It
# has not been seen to take more of a step than the last figure.
PROFILED_OP_NS = 1_300
FEWEST_PLAIN_STEPS = 3
MOST_PROFILING_SHARE = 0.6

# A briefer collection is of young objects.
LONG_COLLECTION_NS = 3 * _MS


def walks_the_heap(mean_ns: float) -> float:
    """Only these go away with a fix, and they are the only ones on a free-threaded build."""
    return ramp(mean_ns, LONG_COLLECTION_NS - _MS, LONG_COLLECTION_NS + _MS)


def regularity(times: float, steps: int) -> float:
    """What happens once or twice, or in under a tenth of the steps, is set-up or a checkpoint, and
    would not come to limit each step."""
    enough = max(4, 0.2 * steps)
    return ramp(times, enough / 4, enough)


# What a holder does

# The native stack is followed inwards for as long as it stands for this much of the wait.
NATIVE_FRAME_SHARE = 0.3
# Native stacks that were followed to their end are strays if they have less than this.
WHOLE_STACK_SHARE = 0.1
# A loop polls if most of its cost is in checks, or this much in checks and lines that only branch.
TESTING_SHARE = 0.9

# These read the user's source, so they only choose advice or widen a range. The first are calls
# that answer at once whether something has happened. The second do the work if there is any, so
# they are checks only in a thread that is seen to fail.
_CHECK = re.compile(
    r"\b(empty|qsize|is_set|is_alive|done|ready|locked|query|is_completed|poll)\(0?\)"
)
_TRY = re.compile(r"_nowait\(|\b(block|blocking)=False|\.(get|acquire)\(False\)")
_FAILURE = re.compile(r"(except|raise)\b.*(Empty|Full|BlockingIOError)")
_WAITING_LOOP = re.compile(r"while (not [\w.]+|[\w.]+ is None|len\([\w.]+\) *(==|<) *\w+) *:")
_BRANCH = re.compile(
    r"(while|if|elif) [^-+*/%]+:|(while|if|elif|except)\b.*: *(pass|continue)|(try|except\b.*):"
    r"|while .*\b(time|monotonic|perf_counter)\(\).*:|pass|continue"
)


def are_short_calls(cost_ns: float, mean_ns: float, longest_ns: float) -> bool:
    """Native calls of under 0.3 ms are a part of ordinary Python work, unless a rare long one has a
    good share of their cost."""
    return mean_ns < 0.3 * _MS and (cost_ns > 20 * longest_ns or longest_ns < 0.6 * _MS)


def is_forced_out(times: float, holds: float) -> bool:
    """A holder that gives up the GIL when it is asked, time after time, is in no long call."""
    return times >= max(0.6 * holds, 5)


def is_failure(site: Site) -> bool:
    return any(_FAILURE.match(frame.source) for frame in site.stack[:1])


def is_check(site: Site, fails: bool) -> bool:
    lines = [frame.source for frame in (*site.stack[:1], site.frame) if frame]
    return any(_CHECK.search(line) or (fails and _TRY.search(line)) for line in lines)


def is_poll(site: Site) -> bool:
    """This widens a range, and is never the reason for its lower end."""
    code = site.stack[0].source if site.stack and not site.stack[0].in_library else ""
    return is_check(site, False) or _WAITING_LOOP.match(code) is not None


def only_branches(site: Site) -> bool:
    code = site.stack[0].source.partition("#")[0].strip() if site.stack else ""
    return _BRANCH.fullmatch(code) is not None and not site.stack[0].in_library


def whole_interval_ns(switch_interval_ns: int, is_sampled: bool) -> float:
    """A waiter comes a little late, and from outside a hold is measured only to a millisecond."""
    return switch_interval_ns * (0.6 if is_sampled else 0.9)


# The GPU

# Fewer steps do not show how their length goes with their waits.
FEWEST_STEPS_TO_FIT = 10
# A wait for the GPU ends within this time of the last kernel that it was for.
KERNEL_TO_WAKE_NS = _MS
# Profiled steps whose kernels take longer than this many mean steps are of another kind.
MOST_KERNEL_STEPS = 1.2


def unusual_excess_ns(median_ns: float) -> float:
    """Ordinary noise takes a step no further from a fit than this."""
    return 6 * max(median_ns, LEAST_JITTER_NS)


def too_few_to_fit(steps: int) -> int:
    """No slope may rest on so few of the steps alone."""
    return max(min(steps // 8, 2), steps // 20)


def is_slope_credible(highest: float) -> bool:
    """No wait shortens a step. Where it seems to, the stalled steps are of another kind."""
    return highest > -0.1


def doubt_below_the_waits_seen(highest_slope: float) -> float:
    """Steps that do not grow with a wait at all have room for the whole of it. If they grow a
    little, a steady part of the wait may be costly and a varying part free."""
    return max(ramp(highest_slope, 0.05, 0.25), highest_slope)


def is_device_bound(device_share: float, lost_share: float) -> bool:
    """The first is the trainer's time in waits for the GPU, and in stalls that the GPU hid."""
    return device_share >= max(0.25, 10 * lost_share)


def makes_the_garbage(own_ns: float, set_off_ns: float, collections_ns: float) -> bool:
    """A line that is cheap in itself can stay as it is, once the collector skips the old heap."""
    return set_off_ns >= 0.8 * collections_ns and own_ns >= 0.15 * collections_ns


# Pools and starved threads

# Fewer wakes do not show whom a thread works for.
FEWEST_POOL_WAKES = 10
# A victim may be polling for a thread that it keeps waiting for this much of that thread's life and
# of its own steps. It is not if the two are tied by wakes for the last share of that life.
STARVED_SHARE = 0.25
STARVED_STEPS_SHARE = 0.1
TIED_SHARE = 0.05


def spare_threads(asleep: float) -> float:
    """So many threads are asleep on average, but at times more are, by about the square root. And
    one more thread is worth having only if a good part of it would be put to use."""
    return float(0.4 * asleep**0.5 - 0.4)


# Cores

# Any thread waits for a core at times. It lacks cores from the first share of its life, or from the
# second if something explains that, and never for less than the time that one hiccup can take.
QUEUED_SHARE = 0.25
LEAST_QUEUED_SHARE = 0.1
LEAST_QUEUED_NS = 50 * _MS
# A thread that is ready to run for this much of the time competes for a core.
BUSY_THREAD_SHARE = 0.5
# More workers would find no room on cores that are fuller than this.
FULL_CORES_SHARE = 0.7
# A holder that had no core for this much of its holds would do little harm if it had one.
CORELESS_HOLDER_SHARE = 2 / 3
# A briefer hold is over before a woken thread would have got going anyway.
QUEUEING_HOLD_NS = 500_000
# A thread that waits for the GIL or a core nearly always could still use no more than this allows.
LEAST_UNHINDERED_SHARE = 0.01


def is_queueing(share: float) -> float:
    """Any wake takes a moment on the run queue, whoever has the core."""
    return ramp(share, 0.02, 0.05)


# Ranks

# A rank is late for a cause if it lost this much of the delay to it, beyond what the others did.
EXPLAINING_SHARE = 0.4
# A rank that is so many times as late as usual has stalled. Such stalls are told one by one, unless
# there are more than so many and they come in more than this share of the steps.
STALL_OVER_JITTER = 10
RARE_STALLS = 3
RARE_STALLS_SHARE = 0.05
# A step is slow if it takes so many times as long as the median, and so much longer.
SLOW_STEP = 2.5
SLOW_STEP_EXCESS_NS = 50 * _MS
# A step of which torch missed more would seem to have spent little time in collectives.
UNSEEN_STEP_SHARE = 0.01
# Ranks that report one host share a clock, and are moved only on overwhelming evidence.
SAME_HOST_TOLERANCE_NS = 100 * _MS
# The ranks of a killed job are all at different points. Those that stood still so long were stuck.
STUCK_NS = 500 * _MS
# torch's events and ours are on one clock to within this.
CLOCK_SLACK_NS = 5_000
