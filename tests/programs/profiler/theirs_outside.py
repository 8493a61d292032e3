import torch
from staging import holding, stall
from torch.profiler import profile

import gilmon

x = torch.ones(64)

with profile() as theirs, gilmon.trace():
    stall(lambda: holding.usleep(30_000))
    x.sin()
theirs.export_chrome_trace("theirs.json")
