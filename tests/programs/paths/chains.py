"""Trainers that wait for other threads: `chains.py CASE [off] [LIBRARY]`.

`off` removes the holder of the GIL. It prints the mean step by its own clock.
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import queue
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from staging import beside, busy, holding, say

import gilmon

case, off = sys.argv[1], "off" in sys.argv
cleanup = contextlib.ExitStack()


def score():
    sum(i * i for i in range(20_000))  # CULPRIT


def hog():
    if not off:
        cleanup.enter_context(beside(score, "scorer"))


def read(times=12):
    for _ in range(times):
        time.sleep(0.0005)


def forever(name, action):
    def repeat():
        while True:
            action()

    threading.Thread(target=repeat, name=name, daemon=True).start()


def producer(name="prefetch", work=read, size=1):
    batches = queue.Queue(size)
    forever(name, lambda: batches.put(work()))
    return batches


def hold_in_each_step(after=0.01, seconds=0.03):
    """Returns what to call at the moment from which `after` counts."""
    begun = threading.Event()

    def hold():
        begun.wait()
        begun.clear()
        time.sleep(after)
        if not off:
            holding.usleep(int(seconds * 1e6))  # CULPRIT

    forever("compress", hold)
    return begun.set


# The GIL is guilty.


def prefetch():
    hog()
    return producer().get


def three_hops():
    hog()
    first = producer("stage1")
    return producer("stage3", producer("stage2", first.get).get).get


def futures():
    hog()
    outer, inner = ThreadPoolExecutor(2, "request"), ThreadPoolExecutor(2, "reader")
    return lambda: outer.submit(lambda: inner.submit(read).result()).result()


def timeouts():
    hog()
    batches = producer(work=lambda: read(30))

    def step():
        while True:
            with contextlib.suppress(queue.Empty):
                return batches.get(timeout=0.03)

    return step


def logging_lock():
    class Lines(logging.Handler):
        def emit(self, record):
            read(len(record.getMessage()))

    hog()
    log = logging.getLogger("run")
    log.addHandler(Lines())
    forever("reporter", lambda: (log.warning("." * 16), time.sleep(0.02)))
    return lambda: (time.sleep(0.03), log.warning(""))


def event_loop():
    async def fetch():
        for _ in range(6):
            await asyncio.sleep(0.001)

    hog()
    loop = asyncio.new_event_loop()
    forever("client", loop.run_forever)
    return lambda: asyncio.run_coroutine_threadsafe(fetch(), loop).result()


def reads_then_a_lock():
    """The prefetcher's brief wait for a bystander's lock does not excuse its waits before."""
    hog()
    lock = threading.Lock()

    def with_lock():
        with lock:
            time.sleep(0.002)

    forever("bystander", lambda: (with_lock(), time.sleep(0.001)))
    return producer(work=lambda: (read(), with_lock())).get


def request_and_reply():
    """The receiver is never blocked on a lock, and yet is idle until the trainer asks."""
    hog()
    ours, theirs = socket.socketpair()
    replies = producer("receiver", lambda: theirs.recv(1))
    decoded = producer("decoder", lambda: (replies.get(), read()))
    return lambda: (ours.send(b"?"), decoded.get())


def paused_now_and_then():
    """An evaluator that keeps its own time stops the loop, but does not set its pace."""
    hog()
    batches, may_train = producer(), threading.Event()

    def evaluate():
        may_train.clear()
        time.sleep(0.08)
        may_train.set()
        time.sleep(0.3)

    forever("evaluator", evaluate)
    return lambda: (may_train.wait(), batches.get())


def replies_in_each_step():
    """The thread that hands on replies never waits for the GIL, and is idle between requests."""
    begin, (replies, requests) = hold_in_each_step(0.002, 0.04), os.pipe()
    pool = ThreadPoolExecutor(1, "reader")
    answers = producer("receiver", lambda: (os.read(replies, 1), time.sleep(0.002)))

    def step():
        pool.submit(lambda: (begin(), read(40))).result()
        os.write(requests, b"?")
        answers.get()

    return step


def long_hold():
    """The trainer is blocked all through each hold, and never waits for the GIL itself."""
    begin = hold_in_each_step(0.002, 0.04)
    return producer(work=lambda: (begin(), read(40))).get


def second_longest():
    """Once the reader is quick, the trainer waits for storage instead."""
    hog()
    readers, storage = ThreadPoolExecutor(1, "reader"), ThreadPoolExecutor(1, "storage")

    def step():
        for future in readers.submit(read, 20), storage.submit(time.sleep, 0.06):
            future.result()

    return step


def replicas():
    def replica():
        for _ in range(4):
            if not off:
                score()
            time.sleep(0.002)

    def step():
        threads = [threading.Thread(target=replica) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return step


def decoder():
    hog()
    library, callback = ctypes.CDLL(sys.argv[-1]), ctypes.CFUNCTYPE(None)(lambda: None)
    return lambda: library.decode(callback, 16)


# The GIL is innocent.


def slow_storage():
    begin = hold_in_each_step()
    forever("bystander", lambda: time.sleep(0.002))
    return producer(work=lambda: (begin(), time.sleep(0.08))).get


def prefetcher_ahead():
    """It sits through every hold, while the trainer waits for its device."""
    begin, batches = hold_in_each_step(), producer(work=lambda: read(30), size=2)
    return lambda: (batches.get(), begin(), time.sleep(0.08))


def forwarder_with_slack():
    """Each batch is late on its way, but no batch is made later."""
    begin = hold_in_each_step(0.001)
    made = producer("storage", lambda: time.sleep(0.08), 2)
    return producer("forwarder", lambda: (made.get(), begin(), time.sleep(0.004))).get


def long_pipeline_with_slack():
    """A batch is on its way for longer than the trainer is blocked."""
    hog()
    downloaded = producer("download", lambda: time.sleep(0.2), 4)
    decoded = producer("decode", lambda: (downloaded.get(), read()), 4)
    augmented = producer("augment", lambda: (decoded.get(), read()), 4)
    return lambda: (augmented.get(), time.sleep(0.06))


def one_slow_task():
    """The trainer waits for the starved tasks first, and then for the slow one all the same."""
    hog()
    pool, tasks = ThreadPoolExecutor(3, "load"), [read, read, lambda: time.sleep(0.25)]
    return lambda: list(pool.map(lambda task: task(), tasks))


def progress_reports():
    """A starved thread wakes the trainer again and again, and each time for nothing."""
    hog()
    changed, ready = threading.Condition(), []

    def announce(*results):
        with changed:
            ready.extend(results)
            changed.notify_all()

    def step():
        with changed:
            changed.wait_for(lambda: ready)
            ready.pop()

    forever("remote", lambda: announce(time.sleep(0.2)))
    forever("progress", lambda: (read(8), announce()))
    return step


def unrelated_callbacks():
    library, callback = ctypes.CDLL(sys.argv[-1]), ctypes.CFUNCTYPE(None)(lambda: None)
    library.start_ticking(callback)
    cleanup.callback(lambda: (library.stop_ticking(), callback))
    begin = hold_in_each_step()
    return lambda: (begin(), time.sleep(0.08))


def others_lock():
    lock = threading.Lock()

    def evaluate():
        with lock:
            time.sleep(0.06)
        time.sleep(0.005)

    def step():
        with lock:  # BLOCKED
            pass
        time.sleep(0.01)

    forever("evaluator", evaluate)
    return step


def busy_trainer():
    """It starves a prefetcher that is still ahead of it."""
    batches = producer(work=lambda: read(3))
    return lambda: (batches.get(), busy(0.05))


def polling():
    ready = []
    forever("fetcher", lambda: ready.append(read(8)))

    def step():
        while not ready:  # CULPRIT
            if off:
                time.sleep(0)
        ready.pop()

    return step


with gilmon.trace(profiler=None) as t, cleanup:
    step = globals()[case]()
    began = time.perf_counter()
    for _ in range(16):
        step()
        t.step()
    say((time.perf_counter() - began) / 16 * 1000)
