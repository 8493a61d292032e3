"""Loops in which a wait's length is not its cost: `costs.py CASE [off] [STEPS]`.

`off` removes the culprit, or applies the real fix. It prints the mean step by its own clock.
`costs.py list` prints the cases.
"""

import asyncio
import collections
import gc
import itertools
import multiprocessing
import os
import queue
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from staging import busy, holding, say

import gilmon

case, off = sys.argv[1], "off" in sys.argv
steps = int(sys.argv[-1]) if sys.argv[-1].isdecimal() else 30
clock = time.perf_counter
forking = multiprocessing.get_context("fork")
TICK = 0.05


def forever(name, action):
    def repeat():
        while True:
            action()

    threading.Thread(target=repeat, name=name, daemon=True).start()


def score():
    sum(i * i for i in range(20_000))  # CULPRIT


def hog():
    if not off:
        forever("scorer", score)


def read(times=12):
    for _ in range(times):
        time.sleep(0.0005)


def logger(*milliseconds):
    """Each call of the result has a thread hold the GIL for the next of these lengths."""
    due, lengths = threading.Semaphore(0), itertools.cycle(milliseconds)

    def log():
        due.acquire()
        if (length := next(lengths)) and not off:
            holding.usleep(1000 * length)  # CULPRIT

    forever("logger", log)
    return due.release


def ticker(sleep=time.sleep, period=TICK):
    """The ticks lie on a grid, so the loop makes up for any that it misses."""
    ticks = itertools.count(clock() + period, period)
    return lambda: sleep(max(next(ticks) - clock(), 0))


def at_most_once_a_tick(work):
    def step():
        began = clock()
        work()
        time.sleep(max(TICK - (clock() - began), 0))

    return step


def serve(receive, send, work=read):
    return lambda: (receive(), work(), send())


def large_heap():
    heap = [[number] for number in range(600_000)]
    gc.collect()
    return heap


helpers = set(globals())

# Deadlines


def on_a_grid():
    log, wait = logger(20, 30), ticker()
    return lambda: (log(), read(6), wait())


def on_an_event():
    log, wait = logger(20, 30), ticker(threading.Event().wait)
    return lambda: (log(), read(6), wait())


def on_a_loops_timer():
    loop = asyncio.new_event_loop()
    log, wait = logger(20, 30), ticker(lambda delay: loop.run_until_complete(asyncio.sleep(delay)))
    return lambda: (log(), read(6), wait())


def rate_limited():
    log = logger(20, 30)
    return at_most_once_a_tick(lambda: (log(), read(6)))


def overruns():
    log = logger(20, 30, 25, 110)
    return at_most_once_a_tick(lambda: (log(), read(6)))


def misses_ticks():
    log = logger(0, 10, 0, 55)
    return lambda: (log(), read(6), time.sleep(TICK - clock() % TICK))


def fixed_sleep():
    log = logger(20, 30)
    return lambda: (log(), read(6), time.sleep(0.02))


def paced_producer():
    log, wait, frames = logger(20, 30), ticker(), queue.Queue(2)
    forever("camera", lambda: (wait(), log(), read(6), frames.put(None)))
    return frames.get


def producer_overruns():
    log, frames = logger(20, 30, 25, 110), queue.Queue(2)
    forever("camera", at_most_once_a_tick(lambda: (log(), read(6), frames.put(None))))
    return frames.get


def same_timer():
    """The sensor waits for the GIL while the trainer sleeps, and both wake on the same ticks."""
    log, wait, sensors_wait = logger(15, 25), ticker(), ticker()
    forever("sensor", lambda: (sensors_wait(), time.sleep(0.008), log(), read(6)))
    return lambda: (read(random.randint(2, 6)), wait())


def device_now_and_then():
    """A device works through a queue of uneven kernels, so there is no tick. Calm steps show it."""
    log, lengths = logger(0, 0, 0, 30), itertools.cycle([0.046, 0.05, 0.054, 0.048, 0.052])

    def step():
        done = clock() + next(lengths)
        log()
        read(6)
        time.sleep(max(done - clock(), 0))

    return step


# Channels


def over_a_socket():
    hog()
    ours, theirs = socket.socketpair()
    forever("prefetch", serve(lambda: theirs.recv(1), lambda: theirs.send(b"b")))
    return lambda: (ours.send(b"?"), ours.recv(1))


def over_a_pipe():
    """The producer runs freely, and is held up once for each batch."""
    log, (reader, writer) = logger(25, 35), os.pipe()
    forever("prefetch", lambda: (log(), read(20), os.write(writer, b"b")))
    return lambda: os.read(reader, 1)


def behind_the_trainers_work():
    """Most of the producer's waiting is over before the trainer is blocked."""
    log, batches = logger(40), queue.Queue(1)
    forever("prefetch", lambda: (log(), read(40), batches.put(None)))
    return lambda: (batches.get(), time.sleep(0.04))


def in_a_child():
    requests, replies = forking.Queue(), forking.Queue()

    def child():
        hog()
        while True:
            serve(requests.get, lambda: replies.put(None))()

    forking.Process(target=child, name="encoder", daemon=True).start()
    return lambda: (requests.put(None), replies.get())


def starved_feeder():
    (take, post), (result, reply) = (
        [pair[0].recv, pair[1].send] if off else [some.get, some.put]
        for pair, some in ((forking.Pipe(False), forking.Queue()) for _ in range(2))
    )

    def child():
        while True:
            serve(take, lambda: reply(None), lambda: time.sleep(0.02))()

    forking.Process(target=child, name="device", daemon=True).start()
    return lambda: (post(None), holding.usleep(20_000), result())  # CULPRIT


def awaits_a_thread():
    hog()
    loop, pool = asyncio.new_event_loop(), ThreadPoolExecutor(1, "prefetch")
    return lambda: loop.run_until_complete(loop.run_in_executor(pool, read, 24))


def polls():
    hog()
    batches = collections.deque()
    forever("prefetch", lambda: batches.append(read(random.randint(24, 32))))

    def step():
        while not batches:
            time.sleep(0.012)
        batches.popleft()

    return step


def slow_reader():
    """The storage is slow by itself, and would absorb all the trainer's own waits."""
    log, (reader, writer) = logger(15, 25), os.pipe()
    forever("storage", lambda: (time.sleep(random.uniform(0.04, 0.06)), os.write(writer, b"b")))
    return lambda: (log(), read(6), os.read(reader, 1))


def idle_reader():
    """The same storage, but it begins only when it is asked."""
    log, (ours, theirs) = logger(15, 25), socket.socketpair()
    work = lambda: time.sleep(random.uniform(0.02, 0.03))  # noqa: E731
    forever("storage", serve(lambda: theirs.recv(1), lambda: theirs.send(b"b"), work))
    return lambda: (log(), read(6), ours.send(b"?"), ours.recv(1))


def starved_bystander():
    """Another thread waits for the GIL while the trainer reads from one that never does."""
    log, (ours, theirs) = logger(15, 25), socket.socketpair()
    work = lambda: (log(), time.sleep(random.uniform(0.04, 0.06)))  # noqa: E731
    forever("storage", serve(lambda: theirs.recv(1), lambda: theirs.send(b"b"), work))
    forever("heartbeat", lambda: time.sleep(0.003))
    return lambda: (ours.send(b"?"), ours.recv(1))


def busy_producer():
    """The producer is slow by its own Python code, and a heartbeat gets the GIL at each write."""
    reader, writer = os.pipe()
    forever("producer", lambda: (busy(random.uniform(0.02, 0.03)), os.write(writer, b"b")))
    if not off:
        forever("heartbeat", lambda: time.sleep(0.002))
    return lambda: os.read(reader, 1)


# Collections, and cores


def collects():
    heap = large_heap()
    return lambda: (time.sleep(0.02), off or gc.collect(), heap)  # CULPRIT


def producer_collects():
    heap, batches = large_heap(), queue.Queue(1)
    forever("prefetch", lambda: batches.put((read(30), off or gc.collect(), heap)))  # CULPRIT
    return batches.get


def child_collects():
    batches = forking.Queue(2)

    def child(heap):
        while heap:
            batches.put((read(30), off or gc.collect()))  # CULPRIT

    forking.Process(target=child, args=[large_heap()], name="loader", daemon=True).start()
    return batches.get


def queued_behind_the_holder():
    """The kernel never lets a woken batch thread take the core from a running one."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    due = threading.Semaphore(0)
    forever("logger", lambda: (due.acquire(), off or busy(0.0025)))  # CULPRIT
    return lambda: [(due.release(), time.sleep(0.0005)) for _ in range(10)]


if case == "list":
    say([name for name in globals() if name not in {*helpers, "helpers"}])
    sys.exit()
random.seed(0)
with gilmon.trace(profiler=None) as t:
    step = globals()[case]()
    t.step()
    began = clock()
    for _ in range(steps):
        step()
        t.step()
    say((clock() - began) / steps * 1000)
