"""Very many threads or blocks: `crowd.py relay THREADS`, `crowd.py ping_pong ROUNDS`.

With `preempting` after these, a woken thread may take the core from its waker, which still has the
GIL. That adds a wait for the GIL to each such wake.
"""

import os
import queue
import sys
import threading
import time

from staging import holding

import gilmon

case, count = sys.argv[1], int(sys.argv[2])
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
if "preempting" not in sys.argv:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
threading.stack_size(256 << 10)
queues = [queue.SimpleQueue() for _ in range(count + 1 if case == "relay" else 2)]
asked = threading.Event()


def hold():
    while asked.wait():
        asked.clear()
        holding.usleep(200_000)  # CULPRIT


def pass_on(index):
    while True:
        if queues[index].get() and index == 0:
            asked.set()
            time.sleep(0.05)
        queues[index + 1].put(False)


with gilmon.trace(profiler=None) as t:
    threading.Thread(target=hold, name="holder", daemon=True).start()
    for index in range(len(queues) - 1):
        threading.Thread(target=pass_on, args=(index,), name=f"hop-{index}", daemon=True).start()
    for _ in range(4):
        for turn in range(1 if case == "relay" else count // 4):
            queues[0].put(turn == 0)
            queues[-1].get()
        t.step()
