import shutil
import time

import torch

import gilmon
from gilmon.record.torch import own_profiler

x = torch.ones(64)
check = own_profiler.check_export
own_profiler.check_export = lambda path: (check(path), shutil.copy(path, "torch.json"))
with gilmon.trace():
    for _ in range(300):
        x.add_(1)
        time.sleep(0.003)
