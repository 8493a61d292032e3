"""`training.py CASE`: real torch loops with the GIL off. With `ranks`, under torchrun."""

import gc
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from lagging import start_laggard
from staging import LONG_US, say

import gilmon

CASE, STEPS = sys.argv[1], 8
sys.modules["triton"] = None  # An optimizer would import it, and it turns the GIL on.


def pause_everyone():
    start_laggard(2 * LONG_US)
    # A moment later, so that the stop does not find this thread still waiting for its start.
    collector = threading.Timer(0.02, gc.collect)
    collector.start()
    while collector.is_alive():
        time.sleep(0.001)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        if CASE == "worker" and step % 2:
            pause_everyone()
        return torch.randn(16, 64)


model = torch.nn.Linear(64, 64)
if CASE == "ranks":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
workers = {"num_workers": 1, "multiprocessing_context": "fork"} if CASE == "worker" else {}
gc.freeze()
with gilmon.trace():
    for step, batch in enumerate(torch.utils.data.DataLoader(Batches(), None, **workers)):
        if step % 2 and CASE != "worker" and os.environ.get("RANK", "1") == "1":
            with torch.profiler.record_function("unlucky"):
                pause_everyone()
        model(batch).sum().backward()
        optimizer.step()
if CASE == "ranks":
    dist.barrier()
    dist.destroy_process_group()
say(sys._is_gil_enabled())
