"""The trainer waits for a producer, which waits for a list that a third thread sorts.

With `off`, that thread sorts a copy. It says how long the trainer waited for its batches.
"""

import queue
import random
import sys
import threading
import time

from staging import beside, say

import gilmon

STEPS, ITEMS = 10, 20
numbers, shared = [random.random() for _ in range(600_000)], []
batches = queue.Queue(1)


def score():
    items = [] if "off" in sys.argv else shared
    items[:] = numbers
    items.sort()  # CULPRIT


def produce():
    for _ in range(STEPS):
        for _ in range(ITEMS):
            time.sleep(0.001)
            shared.append(0.5)
        batches.put("batch")


waited = 0
with gilmon.trace(profiler=None) as t, beside(score, "score", 0.03):
    threading.Thread(target=produce, name="produce").start()
    for _ in range(STEPS):
        began = time.perf_counter()
        batches.get()
        waited += time.perf_counter() - began
        t.step()
say(1e3 * waited)
