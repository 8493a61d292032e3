"""Keeps the tests that run beside a program from starving gilmon's sampler in it.

Time in which the sampler has no core goes unsampled. On two busy cores that is up to a quarter of a
hold, and would decide every test of a culprit's share. Real-time priority leaves about 1%. It takes
root, and without that the tests run as they are.
"""

import contextlib
import os
import threading
from pathlib import Path

# The sampler sets its own policy as it starts, so each new thread is looked at several times.
LOOKS, SECONDS_APART = 4, 0.015


def newest_id():
    return int(Path("/proc/loadavg").read_text().split()[-1])


class SamplerPriority(threading.Thread):
    """Raises the samplers of the programs whose session is in `sessions`."""

    def __init__(self):
        super().__init__(daemon=True)
        self.sessions = set()
        self._done = threading.Event()
        self._newest = [newest_id()] * LOOKS
        self.start()

    def run(self):
        while not self._done.wait(SECONDS_APART):
            self._newest.append(newest_id())
            for thread in range(self._newest.pop(0) + 1, self._newest[-1] + 1):
                with contextlib.suppress(OSError):
                    is_ours = os.getsid(thread) in self.sessions
                    if is_ours and Path(f"/proc/{thread}/comm").read_bytes() == b"gilmon-sampler\n":
                        policy = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK
                        os.sched_setscheduler(thread, policy, os.sched_param(1))

    def stop(self):
        self._done.set()
        self.join()
