import ctypes

from staging import LONG_US, holding, stall

import gilmon

getpid = ctypes.CDLL(None).getpid
with gilmon.trace(profiler=None):
    for _ in range(500_000):
        getpid()
    stall(lambda: holding.usleep(LONG_US), 5)  # CULPRIT
