import gc
import sys
import time

import gilmon


class Shard:
    def __del__(self):
        end = time.perf_counter() + 0.03
        while time.perf_counter() < end:
            if "sleeper" in sys.argv:
                time.sleep(0.03)


kept = [[number] for number in range(500_000)] if "heap" in sys.argv else None
with gilmon.trace(profiler=None) as trace:
    for _ in range(30):
        if kept is None:
            shard = Shard()
            shard.itself = shard
            del shard
        gc.collect(2 if kept else 0)
        trace.step()
