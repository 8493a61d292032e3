"""Defines the numbers of the spool format. csrc/ has the same; docs/formats.md explains them."""

import enum

MAGIC = b"GILMON"
VERSION = 2


class Chunk(enum.IntEnum):
    NOTES = 1
    EVENTS = 2
    SAMPLES = 3
    MARKS = 4
    HEARTBEAT = 5
    BLOCKS = 6
    PAUSES = 7


# Kinds of chunk up to this number are reserved for later releases. A higher number means damage.
LAST_CHUNK_KIND = 255
# The writer's largest chunk has 16 MiB of notes or samples.
MAX_CHUNK_BYTES = 32 << 20


# These are the kinds of event. In a spool the fourth is a change of thread, and a change to thread
# 0 is a gap.
WAIT, ACQUIRE, RELEASE, GAP = range(4)

# These are the kinds of sample.
RUNNING, BLOCKED, CPU_STACK, WAITER, UNCONTENDED, LISTENING, NOT_LISTENING = range(7)
AWAITED_HOLDING, AWAITED_RUNNING, AWAITED_ASLEEP = range(7, 10)
# These are the bits of a sample's signs.
MOVING = 1  # The holder ran on while it was read.
FAULTING = 2  # The holder waited for pages.
FINALIZING = 4  # The holder was in a finalizer.
COLLECTING = 8  # The holder was in a collection, whether in a finalizer or not.
PREEMPTED = 16  # The holder had hardly had a core since the sample before.
IN_TURN = 32  # The sample is of an event loop's thread instead of the holder.
RELEASED = 64  # That thread did not hold the GIL.

# A block's record can have one of these in place of the waker's id.
STILL_BLOCKED = 2**32 - 1
SEEN_ASLEEP = 2**32 - 2
SEEN_RUNNING = 2**32 - 9
ON_DEVICE = 2**32 - 3
STILL_ON_DEVICE = 2**32 - 4
# A record with one of these is no block, but evidence on a device's queue.
DEVICE_EVIDENCE = DEVICE_BUSY, DEVICE_DRAINED, DEVICE_DRY, LAUNCH_COUNT = tuple(
    2**32 - n for n in (5, 6, 7, 8)
)


class PauseKind(enum.IntEnum):
    NONE = 0  # What was taken for a pause has turned out to be a block.
    STOPPED = 1
    AWAITS_LAGGARDS = 2
    AWAITS_LOCK = 3


class Mark(enum.IntEnum):
    STEP = 1
    OPTIMIZER_STEP = 2
    RUN_QUEUE = 3
    SPAN_BEGIN = 4  # The value of both is an `Activity`.
    SPAN_END = 5
    CALL_ENTER = 6
    CALL_LEAVE = 7
    CALLS_LOST = 8
    CPU_TIME = 9
    AWAITS_WORKER = 10
    STEP_NUMBER = 11
    GROUP = 12


# A child gets this name if it came from os.fork and not from multiprocessing.
PLAIN_FORK = "forked child"
