"""`fixes.py CASE [fixed]` prints its median step, by its own clock."""

import queue
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from staging import holding, say

import gilmon

case, is_fixed = sys.argv[1], "fixed" in sys.argv
due = threading.Semaphore(0)


def average():
    holding.usleep(30_000)
    holding.usleep(30_000)


def summarise():
    if not is_fixed:
        holding.usleep(30_000)
        holding.usleep(30_000)
        average()
        holding.usleep(30_000)


def upload():
    holding.usleep(70_000)


def ops(count=20):
    for _ in range(count):
        time.sleep(0.002)


def on_a_thread(*jobs):
    def loop():
        while due.acquire():
            time.sleep(0.005)
            for job in jobs:
                job()

    threading.Thread(target=loop, name="logger", daemon=True).start()


def direct():
    on_a_thread(summarise)
    return lambda: (due.release(), ops())


def two_jobs():
    on_a_thread(summarise, upload)
    return lambda: (due.release(), ops())


def task():
    pool = ThreadPoolExecutor(1)
    return lambda: (pool.submit(summarise), ops())


def chain():
    on_a_thread(summarise)
    pool = ThreadPoolExecutor(1, "reader")
    return lambda: pool.submit(lambda: (due.release(), ops())).result()


def behind_storage():
    """The trainer would only wait longer for the storage."""
    on_a_thread(summarise)
    requests, replies = queue.Queue(), queue.Queue()

    def store():
        while requests.get():
            time.sleep(0.25)
            replies.put(True)

    threading.Thread(target=store, name="storage", daemon=True).start()
    return lambda: (requests.put(True), due.release(), ops(), replies.get())


with gilmon.trace(profiler=None) as t:
    step, lengths = globals()[case](), []
    for _ in range(8):
        began = time.perf_counter()
        step()
        t.step()
        lengths.append(1e3 * (time.perf_counter() - began))
say(statistics.median(lengths))
