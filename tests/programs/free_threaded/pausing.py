"""`pausing.py CASE`: what can stall a thread with no GIL, and what only looks as if it could.

A thread named "victim" ticks, and says by how much it was late in all. The guilty line ends in
`# CULPRIT` and the case's name.
"""

import contextlib
import gc
import json
import logging
import os
import queue
import random
import sys
import threading
import time

from staging import LONG_US, beside, busy, holding, say

import gilmon

ROUNDS, REST, TICK = 6, 0.01, 0.001
# A tick that is later than this was stalled. The rest is the cost of sleeping.
STALLED = 0.01
lock = threading.Lock()


def shuffled(count):
    return [random.random() for _ in range(count)]


def nothing():
    pass


def collections(stack):
    heap = [[n] for n in range(4_000_000)]
    stack.callback(heap.clear)

    def collect():
        gc.collect()  # CULPRIT collections

    return collect, nothing


def long_call(stack):
    return lambda: holding.usleep(LONG_US), nothing


def long_call_and_collection(stack):
    def call():
        holding.usleep(LONG_US)  # CULPRIT long_call_and_collection

    stack.enter_context(beside(gc.collect, "collector", 0.02))
    return call, nothing


def dumps_and_frames(stack):
    numbers = tuple(shuffled(400_000))

    def dump():
        json.dumps(numbers)  # CULPRIT dumps_and_frames

    stack.enter_context(beside(sys._current_frames, "watchdog", 0.01))
    return dump, nothing


def shared_list(stack):
    shared, private, numbers = [], [], shuffled(600_000)

    def sort():
        shared[:] = numbers
        shared.sort()  # CULPRIT shared_list

    def sort_another():
        private[:] = numbers
        private.sort()

    stack.enter_context(beside(sort_another, "bystander"))
    return sort, lambda: shared.append(0.5)


def take_the_lock():
    with lock:
        pass


def with_lock(stack):
    def hold():
        with lock:
            time.sleep(LONG_US / 1e6)  # CULPRIT with_lock

    # It waits its turn too, and so is often the one that wakes the victim.
    stack.enter_context(beside(take_the_lock, "bystander", 0.0005))
    return hold, take_the_lock


def acquired_lock(stack):
    def hold():
        lock.acquire()
        time.sleep(LONG_US / 1e6)  # CULPRIT acquired_lock
        lock.release()

    stack.enter_context(beside(take_the_lock, "bystander", 0.0005))
    return hold, take_the_lock


def logging_lock(stack):
    class Slow(logging.Handler):
        def emit(self, record):
            if record.levelno == logging.ERROR:
                time.sleep(LONG_US / 1e6)  # CULPRIT logging_lock

    log = logging.Logger("staged")
    log.addHandler(Slow())
    return lambda: log.error("slow"), lambda: log.info("quick")


def owner_is_stopped(stack):
    """The lock's owner would be quick, were it not for the laggard."""
    called = threading.Event()

    def call():
        called.set()
        holding.usleep(LONG_US)  # CULPRIT owner_is_stopped

    def own():
        if called.wait(0.1):
            called.clear()
            with lock:
                time.sleep(3 * TICK)
                # This stops the world too, and has no work that busy cores could make long.
                sys._current_frames()

    stack.enter_context(beside(own, "bystander"))
    return call, take_the_lock


def yielding(stack):
    return lambda: busy(LONG_US / 1e6), lambda: [os.sched_yield() for _ in range(1000)]


def idle(stack):
    """Every way to wait for work, while other threads are busy."""
    event, plain, simple = threading.Event(), queue.Queue(), queue.SimpleQueue()
    # As trio and gevent keep their idle threads.
    library, gate = {}, threading.Lock()
    exec(compile("def rest(gate): gate.acquire()", "/site-packages/pool.py", "exec"), library)
    gate.acquire()
    waits = event.wait, plain.get, simple.get, lambda: library["rest"](gate)
    for wait in waits:
        thread = threading.Thread(target=wait, name="idler")
        thread.start()
        stack.callback(thread.join)
    for wake in (event.set, lambda: plain.put(1), lambda: simple.put(1), gate.release):
        stack.callback(wake)
    return lambda: busy(LONG_US / 1e6), nothing


def in_a_folder_named_for_python(stack):
    """The victim waits at a lock that it has taken itself, as a library's idle thread does."""
    own, gate = {}, threading.Lock()
    exec(compile("def rest(gate): gate.acquire()", "/home/python3.14-tests/a.py", "exec"), own)
    gate.acquire()
    stack.enter_context(beside(lambda: gate.locked() and gate.release(), "opener", pause=0.1))
    return lambda: busy(0.05), lambda: own["rest"](gate)


def main():
    gc.disable()
    done, late = threading.Event(), []

    def tick():
        while not done.is_set():
            began = time.perf_counter()
            time.sleep(TICK)
            touch()
            late.append(time.perf_counter() - began - TICK)

    def work():
        for _ in range(ROUNDS):
            time.sleep(REST)
            action()
        done.set()

    with gilmon.trace(profiler=None), contextlib.ExitStack() as stack:
        action, touch = globals()[sys.argv[1]](stack)
        threads = [threading.Thread(target=tick, name="victim")]
        threads.append(threading.Thread(target=work, name="worker"))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    say({"late_ms": 1e3 * sum(t for t in late if t > STALLED), "gil": sys._is_gil_enabled()})


main()
