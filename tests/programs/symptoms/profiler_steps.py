import torch
from hogged_training import train

import gilmon

theirs = torch.profiler.profile(
    schedule=torch.profiler.schedule(wait=5, warmup=1, active=3, repeat=1)
)
with gilmon.trace(profiler=theirs):
    for step in range(10):
        train(step)
        theirs.step()
