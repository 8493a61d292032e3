"""Steps whose largest cost is not a plain hold of the GIL: `largest_cost.py CASE`."""

import copy
import hashlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gilmon

DATA = bytes(1 << 20)
MODEL = [{"shape": [number], "members": {"name": [str(number)]}} for number in range(3000)]


def for_a_while(seconds, work):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        work()


def hashing(_):
    end = time.perf_counter() + 0.06
    while time.perf_counter() < end:
        hashlib.sha256(DATA)  # CULPRIT


def sleeping(_):
    time.sleep(0.06)  # CULPRIT


def scattered(_):
    time.sleep(0.015)
    time.sleep(0.015)
    time.sleep(0.015)
    time.sleep(0.015)


def in_a_pool(t, work):
    with ThreadPoolExecutor(1, "download") as pool:
        for number in range(25):
            pool.submit(work, number).result()
            t.step()


def with_a_rare_job(t):
    with ThreadPoolExecutor(1, "download") as pool:
        for number in range(25):
            pool.submit(sleeping, number).result()
            if number == 10:
                pool.submit(lambda: time.sleep(0.4)).result()
            t.step()


def evaluate():
    """Its time is spread over many lines."""
    for_a_while(0.5, lambda: copy.deepcopy(MODEL[:50]))


def with_evaluation(t):
    for number in range(60):
        time.sleep(0.005)
        if number in (20, 40):
            evaluate()
        t.step()


def with_one_long_sleep(t):
    for number in range(60):
        for_a_while(0.005, tuple)
        if number % 20 == 5:
            time.sleep(0.007)
        if number == 30:
            time.sleep(0.311)  # CULPRIT
        t.step()


with gilmon.trace(profiler=None) as t:
    globals()[sys.argv[1]](t, *(globals()[name] for name in sys.argv[2:]))
