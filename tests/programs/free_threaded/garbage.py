"""A thread makes cycles beside a large heap. The argument, if any, is a line to run first."""

import gc
import sys
import threading
import time

import gilmon

heap = [[number] for number in range(1_000_000)]
exec("".join(sys.argv[1:]), {"gc": gc})


def make_cycles():
    for _ in range(4_000_000):
        cycle = []
        cycle.append(cycle)


maker = threading.Thread(target=make_cycles, name="maker")
with gilmon.trace(profiler=None) as t:
    maker.start()
    while maker.is_alive():
        time.sleep(0.002)
        t.step()
