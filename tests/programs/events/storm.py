"""Four threads pass the GIL around until they have waited often enough to fill the trace's budget.
A monitor counts the same events in the native core."""

import contextlib
import os
import time
from collections import Counter

from staging import beside, holding, say, stall

import gilmon

zeros, totals = os.open("/dev/zero", os.O_RDONLY), Counter()


def read():
    os.read(zeros, 65536)
    holding.sched_yield()  # Or threads that share one core would hardly ever wait.


with gilmon.trace(profiler=None), gilmon.monitor(threshold=None) as monitor:
    with contextlib.ExitStack() as readers:
        for name in "abcd":
            readers.enter_context(beside(read, f"reader {name}"))
        while totals["all_waits"] < 150_000:
            time.sleep(0.2)
            totals.update(monitor.stats())
        stall(lambda: holding.usleep(200_000), 3)  # CULPRIT
    totals.update(monitor.stats())
say(totals)
