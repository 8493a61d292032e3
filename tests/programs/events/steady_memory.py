import ctypes
import os

from staging import say

import gilmon

getpid = ctypes.CDLL(None).getpid


def resident_after(calls):
    for _ in range(calls):
        getpid()
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")


with gilmon.trace(profiler=None):
    early = resident_after(1_000_000)
    say(resident_after(9_000_000) - early)
    os._exit(0)
