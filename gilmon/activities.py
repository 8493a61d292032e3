"""What a thread can be doing. Spools and traces store these numbers."""

import enum


class Activity(enum.IntEnum):
    GC_0 = 0
    GC_1 = 1
    GC_2 = 2
    OWN_WORK = 3
    DATA = 4
    BACKWARD = 5
    COLLECTIVE = 6
    BARRIER = 7
    MUTED = 8  # torch.profiler, on all threads.
    PINNING = 9
    UNRECORDED = 10  # The events of all threads are missing.
    # The thread's GPU had work all this time, and at the end the thread was waiting for that.
    DEVICE_BUSY = 11
    # The thread had waited for all of the GPU's work, and had not yet given it more.
    DEVICE_DRY = 12
    # These are steps under the trial of an experiment, and those in which the last one wears off.
    HOLD_BACK = 13
    SWITCH_INTERVAL = 14
    GC_FREEZE = 15
    GC_IN_STEP = 16
    SETTLING = 17


# A wait for the ranks of the process's group N is also an activity of this kind plus N.
FIRST_GROUP = 1000
# This thread of `gilmon.expect` keeps asking for the GIL. It is a victim only by name.
PROBE_THREAD = "gilmon-probe"
# A step that goes on for this long may never end, so a monitor dumps it at once.
ENDLESS_STEP_NS = 2_000_000_000
COLLECTIONS = (Activity.GC_0, Activity.GC_1, Activity.GC_2)
TRIALS = tuple(kind for kind in Activity if Activity.HOLD_BACK <= kind <= Activity.SETTLING)
# What happens in these is gilmon's doing, and is in no figure of a report.
OURS = (Activity.OWN_WORK, *TRIALS)


class Blocked(enum.IntEnum):
    """What a thread was blocked on, other than the GIL."""

    LOCK = 0  # Or anything built on locks: a queue, an event, a future.
    RETRIED = 1  # A lock too. The wait timed out, and the thread waited again.
    WORKER = 2  # A DataLoader's worker, whose pid stands for the waker.
    CALLBACK = 3  # A native thread that ran Python code meanwhile. This is inferred.
    ASLEEP = 4  # Anything else. This is sampled, and may overlap the two before it.
    DEVICE = 5  # A GPU. The thread may spin meanwhile, and may keep the GIL.
    RUNNING = 6  # Nothing: the trainer was at work in a slow step. This is sampled too.
