"""Keeps a monitor busy for so many seconds, with new threads and new code all the time, and prints
the resident memory at each tenth of that."""

import os
import sys
import threading
import time
from pathlib import Path

from staging import beside, holding, say

import gilmon

seconds, null, made = float(sys.argv[1]), os.open(os.devnull, os.O_WRONLY), 0


def write():
    for _ in range(1000):
        os.write(null, b"")


def something_new():
    global made  # noqa: PLW0603
    made += 1
    scope = {"holding": holding}
    exec(compile("def work():\n holding.usleep(2000)", f"made{made}.py", "exec"), scope)
    thread = threading.Thread(target=scope["work"], name=f"job-{os.urandom(4).hex()}")
    thread.start()
    thread.join()


resident = []
with (
    gilmon.monitor(threshold=None) as monitor,
    beside(write, "writer"),
    beside(something_new, "maker", pause=0.02),
):
    monitor.totals()
    for tenth in range(10):
        end = time.monotonic() + seconds / 10
        while time.monotonic() < end:
            second = time.monotonic() + min(1, seconds / 10)
            while time.monotonic() < second:
                write()
            if tenth % 5 < 3:  # At times nobody reads.
                monitor.totals()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
    totals = monitor.totals()
say(
    {
        "resident_mib": resident,
        "events": 2 * totals["all_acquisitions"] + totals["all_waits"],
        "dropped": totals["dropped_events"],
        "threads_made": made,
        "rows": [len(totals["threads"]), len(totals["holders"])],
    }
)
