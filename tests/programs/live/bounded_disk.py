import ctypes
import pathlib
import time

from staging import LONG_US, holding, say, stall

import gilmon

getpid, sizes = ctypes.CDLL(None).getpid, []
with gilmon.monitor(threshold=None, max_bytes=1 << 20, keep_seconds=1) as monitor:
    for _ in range(6):
        for _ in range(200_000):
            getpid()
        stall(lambda: holding.usleep(LONG_US))  # CULPRIT
        time.sleep(0.06)
        sizes.append(sum(path.stat().st_size for path in pathlib.Path("gilmon-dumps").glob("*/*")))
    monitor.dump("last.json")
say(max(sizes))
