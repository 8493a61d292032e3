"""The main thread is blocked on each kind of thing in turn, and a thread of that name wakes it."""

import queue
import signal
import threading
import time
from concurrent.futures import Future

import gilmon


def woken_by(name, wait, wake, prepare=lambda: None):
    prepared = threading.Event()

    def run():
        prepare()
        prepared.set()
        time.sleep(0.1)
        wake()

    thread = threading.Thread(target=run, name=name)
    thread.start()
    prepared.wait()
    wait(thread)


def take_in_with(lock):
    with lock:  # rlock
        pass


lock, rlock, event, future = threading.Lock(), threading.RLock(), threading.Event(), Future()
items, simple, semaphore = queue.Queue(), queue.SimpleQueue(), threading.Semaphore(0)
with gilmon.trace(profiler=None):
    woken_by("lock", lambda _: lock.acquire(), lock.release, lock.acquire)  # lock
    woken_by("rlock", lambda _: take_in_with(rlock), rlock.release, rlock.acquire)
    woken_by("event", lambda _: event.wait(), event.set)  # event
    woken_by("queue", lambda _: items.get(), lambda: items.put(1))  # queue
    woken_by("timed", lambda _: items.get(timeout=60), lambda: items.put(1))  # timed
    woken_by("simple", lambda _: simple.get(), lambda: simple.put(1))  # simple
    woken_by("future", lambda _: future.result(), lambda: future.set_result(1))  # future
    woken_by("semaphore", lambda _: semaphore.acquire(), semaphore.release)  # semaphore
    woken_by("join", lambda thread: thread.join(), lambda: None)  # join
    assert not lock.acquire(timeout=0.1)  # None

    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        lock.acquire()  # None
    except ZeroDivisionError:
        print("interrupted")
