"""Trainers that wait for a real loader: `loaders.py CASE [off]`. It prints the mean step."""

import contextlib
import hashlib
import sys
import threading
import time

import torch
from staging import beside, busy, holding, say
from torch.utils.data import DataLoader, IterableDataset

import gilmon

case, off = sys.argv[1], "off" in sys.argv
cleanup = contextlib.ExitStack()


class Made(IterableDataset):
    def __init__(self, make, count):
        self.make, self.count = make, count

    def __iter__(self):
        return map(self.make, range(self.count))


def refill(index):
    if index % 16 == 15 and off:
        time.sleep(0.15)
    elif index % 16 == 15:
        holding.usleep(150_000)  # CULPRIT
    return torch.zeros(4) if case == "shared_tensors" else bytes(100_000)


def feeder():
    return DataLoader(Made(refill, 80), None, num_workers=1, prefetch_factor=40), 0.015


def shared_tensors():
    return DataLoader(Made(refill, 64), None, num_workers=2, prefetch_factor=20), 0.008


def slow_dataset():
    """It keeps the feeder waiting for every batch, but is itself what takes the time."""

    def make(index):
        (time.sleep if off else busy)(0.05)
        return torch.zeros(4)

    return DataLoader(Made(make, 40), None, num_workers=1), 0.002


class Batch:
    def __init__(self, index):
        self.parts = [bytes(10)] * 12

    def pin_memory(self):
        for _ in self.parts:
            time.sleep(0.0005)  # Like a copy, it gives up the GIL.
        return self


def score():
    sum(i * i for i in range(20_000))  # CULPRIT


def pin_memory(make=Batch):
    vars(torch.accelerator).update(
        is_available=lambda: True, current_device_index=lambda: 0, set_device_index=lambda _: None
    )
    batches = iter(DataLoader(Made(make, 24), None, num_workers=1, pin_memory=True))
    if not off:
        cleanup.enter_context(beside(score, "scorer"))
    return batches, 0.002


def pin_memory_with_slack():
    return pin_memory(lambda index: Batch(time.sleep(0.15)))


def starved_worker():
    """One of three workers has a busy thread of its own."""

    def refresh():
        while True:
            score()

    def start(worker):
        if worker == 1 and not off:
            threading.Thread(target=refresh, name="refresher", daemon=True).start()

    def make(index):
        Batch(index).pin_memory()
        return torch.zeros(4)

    return DataLoader(Made(make, 12), None, num_workers=3, worker_init_fn=start), 0.002


def thread_pool():
    """Each sample keeps the GIL for a quarter of its time, and needs hardly any CPU."""
    from torchdata import nodes

    def tokenize():
        holding.usleep(2000)  # CULPRIT

    def load(_):
        time.sleep(0.006)
        tokenize()
        return hashlib.md5(b"").digest()

    threads = int(sys.argv[2])
    samples = nodes.ParallelMapper(
        nodes.IterableWrapper(range(320)), load, threads, method="thread"
    )
    return nodes.Loader(nodes.Batcher(samples, 16)), 0.001


torch.set_num_threads(1)
with gilmon.trace(profiler=None) as t, cleanup:
    loader, device_seconds = globals()[case]()
    ends = []
    for _ in loader:
        time.sleep(device_seconds)
        t.step()
        ends.append(time.perf_counter())
    say((ends[-1] - ends[0]) / (len(ends) - 1) * 1000)
