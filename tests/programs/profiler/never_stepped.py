import torch
from torch.profiler import profile, schedule

import gilmon

x = torch.ones(64)

with gilmon.trace(profiler=profile(schedule=schedule(wait=1, warmup=1, active=1))):
    x.sin()
