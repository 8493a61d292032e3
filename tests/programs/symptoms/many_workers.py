import os
import sys

import torch
from slow_dataset import Slow

import gilmon

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
with gilmon.trace(profiler=None) as t:
    for _ in torch.utils.data.DataLoader(Slow(), num_workers=int(sys.argv[1])):
        t.step()
