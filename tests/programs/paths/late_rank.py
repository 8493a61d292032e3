"""Two ranks with a prefetcher each. On rank 1 a scorer starves it."""

import contextlib
import queue
import threading
import time

import torch
import torch.distributed as dist
from staging import beside, busy

import gilmon

STEPS = 10


def prefetch(batches):
    for _ in range(STEPS):
        for _ in range(40):
            time.sleep(0.0002)
        batches.put(torch.ones(4))


def train(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    batches = queue.Queue(1)
    scoring = beside(lambda: busy(0.01), "scorer") if rank else contextlib.nullcontext()
    with gilmon.trace(profiler=None) as t, scoring:
        threading.Thread(target=prefetch, args=(batches,)).start()
        for _ in range(STEPS):
            dist.all_reduce(batches.get())
            t.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
