import time

import torch
from staging import beside, holding, say

import gilmon

big, timed = torch.ones(4_000_000), 0
with gilmon.trace() as t, beside(lambda: holding.usleep(20_000), pause=0.0005):
    for _ in range(20):
        began = time.perf_counter()
        with torch.profiler.record_function("copy"):
            big.sin_()
        timed += time.perf_counter() - began
        t.step()
say(timed * 1e3)
