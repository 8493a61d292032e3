import os

import torch
from staging import say

import gilmon

x = torch.ones(64)


def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20


with gilmon.trace():
    if os.fork() == 0:
        x.add_(1)  # Faults in torch's code.
        before = resident()
        for _ in range(400_000):
            x.add_(1)
        say(resident() - before)
        with gilmon.trace("child.json"):
            x.sin()
        os._exit(0)
    assert os.wait()[1] == 0
