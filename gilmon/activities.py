"""What a thread can be marked as doing. Spools and traces store these numbers."""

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


COLLECTIONS = (Activity.GC_0, Activity.GC_1, Activity.GC_2)
