import os
import sys

import torch
from slow_dataset import Slow, pin_to_one_core

import gilmon


def start_worker(worker):
    pin_to_one_core(worker)
    exec(sys.argv[1], {"os": os})


with gilmon.trace(profiler=None) as t:
    for _ in torch.utils.data.DataLoader(Slow(), num_workers=2, worker_init_fn=start_worker):
        t.step()
