import ctypes
import threading
import time

import gilmon


def release(times):
    time.sleep(0.05)
    for _ in range(times):
        getpid()


getpid = ctypes.CDLL(None).getpid
with gilmon.trace(profiler=None):
    for name, times in (("few", 1000), ("many", 31_000)):
        thread = threading.Thread(target=release, args=(times,), name=name)
        thread.start()
        thread.join()
