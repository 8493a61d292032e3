import ctypes
import json
import time
from pathlib import Path

from staging import say

import gilmon

getpid, stamps = ctypes.CDLL(None).getpid, []
with gilmon.trace(profiler=None):
    for _ in range(200):
        time.sleep(0.002)
        before = time.time_ns()
        getpid()
        stamps.append((before, time.time_ns()))
say([json.loads(Path("trace.json").read_bytes())["baseTimeNanoseconds"], stamps])
