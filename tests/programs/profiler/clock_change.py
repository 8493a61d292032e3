"""The wall clock is stepped before a trace's profiler starts, and then in the middle of others.

Says for each trace when its ops ran, by a clock that ignores the step.
"""

import ctypes
import multiprocessing
import sys
import time

import torch
from staging import say

import gilmon

step_clock = ctypes.CDLL(sys.argv[1]).step_wall_clock
x, stamps = torch.ones(64), {}


def ops(name, offset):
    for _ in range(20):
        before = time.monotonic_ns()
        x.add_(1)
        stamps.setdefault(name, []).append((before + offset, time.monotonic_ns() + offset))
        time.sleep(0.01)


def wall_offset():
    return max(time.time_ns() - time.monotonic_ns() for _ in range(100))


for name, seconds in (("forwards", 3600), ("backwards", -0.1)):
    offset = wall_offset()
    with gilmon.trace(f"{name}.json"):
        ops(name, offset)
        step_clock(ctypes.c_int64(int(seconds * 1e9)))
        ops(name, offset)
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start()
        child.join()

offset = wall_offset()
profiler = torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1))
with gilmon.trace("earlier.json", profiler=profiler) as t:
    step_clock(ctypes.c_int64(-60 * 10**9))
    t.step()
    ops("earlier", offset)
say(stamps)
