import shutil
import time

import torch
from staging import say

import gilmon
from gilmon.record.torch import own_profiler

x, stamps = torch.ones(64), []
check = own_profiler.check_export
own_profiler.check_export = lambda path: (check(path), shutil.copy(path, "torch.json"))
with gilmon.trace():
    for _ in range(300):
        before = time.time_ns()
        x.add_(1)
        stamps.append((before, time.time_ns()))
        time.sleep(0.003)
say(stamps)
