"""Freezes an event loop in one of several ways, and prints its lags by its own clock.

Arguments: the case, and "asyncio" or "uvloop".
"""

import asyncio
import gc
import hashlib
import json
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
import types

from staging import LONG_US, busy, holding, say

import gilmon

ROUNDS, SECONDS = 3, LONG_US / 1e6
VALUES = [i / 7 for i in range(400_000)]


async def native():
    json.dumps(VALUES)  # CULPRIT


async def python():
    sum(number * number % 7 for number in range(3_000_000))  # CULPRIT


async def asleep():
    time.sleep(SECONDS)  # CULPRIT


async def released():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 600_000)  # CULPRIT


async def own_poll():
    silent, other_end = socket.socketpair()
    with selectors.EpollSelector() as selector, silent, other_end:
        selector.register(silent, selectors.EVENT_READ)
        selector.select(SECONDS)  # CULPRIT


async def in_a_greenlet():
    import greenlet

    def query():
        time.sleep(SECONDS)  # CULPRIT

    greenlet.greenlet(query).switch()


def nested(depth, function, *arguments):
    return nested(depth - 1, function, *arguments) if depth else function(*arguments)


async def deep():
    nested(100, lambda: time.sleep(SECONDS))  # CULPRIT


async def patched_loop():
    """As nest_asyncio does."""
    original = asyncio.BaseEventLoop._run_once
    asyncio.BaseEventLoop._run_once = types.FunctionType(
        original.__code__.replace(), original.__globals__
    )
    await asyncio.sleep(SECONDS)


async def other_thread():
    def hold():
        time.sleep(0.01)
        holding.usleep(LONG_US)  # CULPRIT

    await asyncio.to_thread(hold)


async def collection():
    gc.collect()  # CULPRIT


async def others_collection():
    await asyncio.to_thread(gc.collect)


async def no_core():
    await asyncio.sleep(SECONDS)


async def awaited():
    await asyncio.sleep(SECONDS)


async def in_a_thread():
    await asyncio.to_thread(hashlib.pbkdf2_hmac, "sha256", b"", b"", 600_000)


async def rare_and_long():
    """More time goes into the short freezes, but the long one does more harm."""
    for _ in range(20):
        time.sleep(0.02)
        await asyncio.sleep(0.002)
    time.sleep(1.5 * SECONDS)  # CULPRIT


async def heartbeat(case):
    async def repeat():
        for _ in range(ROUNDS):
            await asyncio.sleep(0.05)
            await case()

    task, lags = asyncio.create_task(repeat()), []
    while not task.done():
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        lags.append(1e3 * (time.perf_counter() - began - 0.001))
        if case is no_core:
            busy(0.002)
    return lags


def between_loops(run):
    """The time between two loops is no freeze, and nor is the time after the last."""
    for _ in range(ROUNDS):
        run(asyncio.sleep(0.2))
        time.sleep(SECONDS)
    return []


def main(name, library):
    run = __import__(library).run
    heap = [[] for _ in range(3_000_000)] if "collection" in name else []
    hogs = []
    if name == "no_core":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    with gilmon.trace(profiler=None):
        if hogs:
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)
        lags = (
            between_loops(run)
            if name == "between_loops"
            else nested(40, run, heartbeat(globals()[name]))
        )
        for hog in hogs:
            hog.kill()
    say({"lag_ms": sum(lag for lag in lags if lag >= 10), "objects": len(heap)})


main(*sys.argv[1:])
