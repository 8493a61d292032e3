import ctypes
import os
import sys
from pathlib import Path

import gilmon

with gilmon.trace(profiler=None):
    (writer,) = [
        int(tid)
        for tid in os.listdir("/proc/self/task")
        if Path(f"/proc/self/task/{tid}/comm").read_text() == "gilmon-writer\n"
    ]
    core = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, core), os.sched_setaffinity(writer, core)
    os.sched_setscheduler(writer, os.SCHED_IDLE, os.sched_param(0))
    save, restore = ctypes.pythonapi.PyEval_SaveThread, ctypes.pythonapi.PyEval_RestoreThread
    cycle = ctypes.PyDLL(sys.argv[1]).release_and_acquire
    cycle(save, restore, 20_000_000)
