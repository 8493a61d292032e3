import sys

import torch
from torch.profiler import profile, schedule

import gilmon

x = torch.ones(64)

with profile(
    schedule=schedule(wait=1, warmup=1, active=3, repeat=1),
    on_trace_ready=lambda p: p.export_chrome_trace("theirs.json"),
) as theirs:
    for _ in range(int(sys.argv[1])):
        theirs.step()
    import gc

    gc.freeze()  # Which hides the profiler from the gc module.
    with gilmon.trace():
        for _ in range(6):
            x.sin()
            theirs.step()
