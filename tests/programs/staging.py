"""Stages contention for the tests' programs."""

import contextlib
import ctypes
import json
import threading
import time

# Calls through a PyDLL keep the GIL.
holding = ctypes.PyDLL(None)
# Looked up now, because on a culprit's line that could be a hold of its own.
holding.usleep.restype = ctypes.c_int
# For a hold that must get nine tenths of the blame. Its ends go unsampled while the sampler has no
# core, and a busy host takes one away for 20 ms at a time.
LONG_US = 200_000


def say(value):
    print(json.dumps(value), flush=True)


def stall(action, rounds=1, pause=0.005):
    """A thread named "worker" repeats `action` while one named "victim" tries to tick.

    Returns by how many milliseconds each tick was late, by the victim's own clock.
    """
    ticking, done, late = threading.Event(), threading.Event(), []

    def tick():
        while not done.is_set():
            began = time.perf_counter()
            ticking.set()
            time.sleep(0.001)
            late.append(1e3 * (time.perf_counter() - began - 0.001))

    def work():
        try:
            ticking.wait()
            for _ in range(rounds):
                time.sleep(pause)
                action()
        finally:
            done.set()

    threads = [
        threading.Thread(target=tick, name="victim"),
        threading.Thread(target=work, name="worker"),
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return late


@contextlib.contextmanager
def beside(action, name="worker", pause=0.0):
    """Repeats `action` on another thread for as long as the block lasts."""
    done = threading.Event()

    def repeat():
        while not (done.wait(pause) if pause else done.is_set()):
            action()

    thread = threading.Thread(target=repeat, name=name)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def busy(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
