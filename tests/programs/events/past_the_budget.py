import ctypes

from staging import holding, stall

import gilmon

getpid = ctypes.CDLL(None).getpid
with gilmon.trace(profiler=None):
    for _ in range(500_000):
        getpid()
    stall(lambda: holding.usleep(20_000), 5)  # CULPRIT
