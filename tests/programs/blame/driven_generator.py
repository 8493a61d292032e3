"""A thread whose only Python frame is a generator's, because native code drives it."""

import _thread
import threading

from staging import LONG_US, holding, stall

import gilmon


def generator(done):
    yield holding.usleep(LONG_US)  # CULPRIT
    done.set()


def act():
    done = threading.Event()
    _thread.start_new_thread(list, (generator(done),))
    done.wait()


with gilmon.trace(profiler=None):
    stall(act, 2)
