"""Two threads change one dict as fast as they can, or with `apart` one each."""

import sys
import threading
import time

import gilmon

shared = {}


def count(counts):
    end = time.monotonic() + 1
    while time.monotonic() < end:
        counts.update(keys)  # CULPRIT


keys = [(key, key) for key in range(200)]
with gilmon.trace(profiler=None):
    threads = [
        threading.Thread(target=count, args=[{} if "apart" in sys.argv else shared])
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
