"""Prints what a monitor's `totals()` gave in one of several cases."""

import functools
import gc
import json
import operator
import signal
import sys
import threading
import time

from staging import LONG_US, beside, busy, holding, say

import gilmon

VALUES = [i / 7 for i in range(300_000)]


def tick(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        time.sleep(0.001)


def culprits(monitor):
    heap = [[] for _ in range(1_000_000)]

    nones = [None] * 300_000

    def work():
        holding.usleep(LONG_US)  # blocked
        time.sleep(0.01)
        json.dumps(VALUES)  # native
        time.sleep(0.01)
        gc.collect()

    def spin():
        # Counting would spend half of the time in the C function that makes each number.
        for x in nones: a = b = c = d = e = f = g = x  # python # noqa: E701, F841 # fmt: skip

    with gilmon.trace(profiler=None) as t:
        with beside(work, pause=0.01):
            tick(1.5)
        with beside(spin, "spinner"):
            tick(0.5)
    return {"totals": monitor.totals(), "report": t.report().to_dict(), "objects": len(heap)}


def freeing(monitor):
    """Each rebinding frees a large list, and each collection a large cycle."""

    def work():
        rows = [str(n) for n in range(1_000_000)]
        rows = None  # dealloc
        cycle = [bytearray(b"x") * (64 << 20), rows]
        cycle.append(cycle)
        del cycle
        gc.collect(0)

    with gilmon.trace(profiler=None) as t, beside(work, pause=0.01):
        tick(1.5)
    return {"totals": monitor.totals(), "report": t.report().to_dict()}


def freeing_first(monitor):
    """One call begins by freeing a list, and then spends far longer on summing."""
    tables = [[str(number) for number in range(2_000_000)]]
    steps = [tables.clear, functools.partial(sum, range(20_000_000))]

    def work():
        time.sleep(0.02)
        list(map(operator.methodcaller("__call__"), steps))  # CULPRIT

    worker = threading.Thread(target=work, name="worker")
    worker.start()
    while worker.is_alive():
        tick(0.01)
    return monitor.totals()


def readers(monitor):
    readings, stats = [], []
    with beside(lambda: holding.usleep(20_000), pause=0.005):
        for _ in range(10):
            tick(0.05)
            stats.append(monitor.stats())
            readings.append(monitor.totals())
    stats.append(monitor.stats())
    return {"readings": [*readings, monitor.totals()], "stats": stats}


def going_on(monitor):
    """The holder itself reads, at the end of each hold that has kept the main thread waiting."""
    # The first reading would import this, which on busy cores is a hold as long as the others.
    __import__("gilmon.record.top_holders")
    sys.setswitchinterval(10)
    readings = []

    def stall():
        time.sleep(0.05)
        for _ in range(3):
            holding.usleep(LONG_US)  # CULPRIT
            readings.append(monitor.totals())

    monitor.totals()
    thread = threading.Thread(target=stall, name="worker")
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
    return readings


def trainer(monitor):
    """With steps, a hold costs only what it costs the thread that steps."""
    with gilmon.trace(profiler=None) as t:
        t.step()
        time.sleep(0.1)
        with beside(lambda: time.sleep(0.001), "bystander"):
            thread = threading.Thread(target=lambda: (time.sleep(0.1), holding.usleep(LONG_US)))
            thread.start()
            time.sleep(0.6)
        return monitor.totals()


def in_a_handler(monitor):
    readings = []

    def read(*_):
        readings.append(monitor.totals())
        signal.setitimer(signal.ITIMER_REAL, 0.002)

    with beside(lambda: holding.usleep(20_000), pause=0.005):
        tick(0.2)
    signal.signal(signal.SIGALRM, read)
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    monitor.totals()
    tick(0.2)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return [readings[-1]["holders"][0]["thread"], "numpy" in sys.modules]


def stopped_meanwhile(monitor):
    errors = set()

    def read(running):
        try:
            while True:
                running.totals()
        except Exception as error:
            errors.add(str(error))

    for _ in range(30):
        reader = threading.Thread(target=read, args=(monitor,))
        reader.start()
        time.sleep(0.005)
        monitor.stop()
        reader.join()
        monitor = gilmon.monitor(threshold=None)
    return list(errors)


def churn(monitor):
    for number in range(600):
        scope = {"busy": busy}
        exec(compile("def work():\n busy(0.002)", f"made{number}.py", "exec"), scope)
        name = f"job-{number}" if number % 2 else f"job-{'ab' * number}"
        thread = threading.Thread(target=scope["work"], name=name)
        thread.start()
        thread.join()
    time.sleep(2.2)
    return monitor.totals()


with gilmon.monitor(threshold=None, max_bytes=1 << 20) as running:
    say(globals()[sys.argv[1]](running))
