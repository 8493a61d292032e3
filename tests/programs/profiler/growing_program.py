import time

import torch
from staging import beside
from torch.profiler import record_function

import gilmon

x = torch.ones(64)

optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
kept = []
with gilmon.trace(), beside(int, "bystander", 0.001), record_function("all of it"):
    for _ in range(60):
        kept.append([bytes(1000) + b"x" for _ in range(3000)])
        time.sleep(0.01)
        optimizer.step()
    x.sin()
