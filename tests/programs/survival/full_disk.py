import ctypes
import resource
import time

from staging import say

import gilmon

resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
getpid = ctypes.CDLL(None).getpid
with gilmon.trace():
    for _ in range(5):
        time.sleep(0.06)
        for _ in range(20_000):
            getpid()
say("trained")
