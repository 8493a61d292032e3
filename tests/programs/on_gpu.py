"""Programs for a real GPU: `on_gpu.py NAME`."""

import ctypes
import os
import sys
import threading
import time

import torch
from staging import holding, say

import gilmon


def untouched():
    """For `gilmon run`. The variable and the fork work only while the driver has not started."""
    torch.ones(2).sin()
    if os.fork() == 0:
        os._exit(int(torch.ones(1).cuda().item()) - 1)
    status = os.wait()[1]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    say([status, torch.cuda.is_initialized(), torch.cuda.is_available()])


def pinned():
    images = torch.randint(255, (96, 3, 512, 512), dtype=torch.uint8)
    loader = torch.utils.data.DataLoader(images, batch_size=4, num_workers=2, pin_memory=True)
    model = torch.nn.Conv2d(3, 8, 3).cuda()
    optimizer, were_pinned = torch.optim.SGD(model.parameters(), lr=0), []
    with gilmon.trace(profiler=torch.profiler.profile()):
        for batch in loader:
            were_pinned.append(batch.is_pinned())
            model(batch.cuda(non_blocking=True).float()).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
    say(all(were_pinned))


def captured():
    """The trace steps and stops in the middle of a capture."""
    first, second, third = (torch.full((1,), n).cuda() for n in (2.0, 0.0, 0.0))
    graph = torch.cuda.CUDAGraph()
    t = gilmon.trace().start()
    with torch.cuda.graph(graph):
        second.copy_(first)
        t.step()
        third.copy_(second)
        t.stop()
    graph.replay()
    say(third.item())


def unsynchronised():
    torch.ones(1, device="cuda").item()
    with gilmon.trace():
        torch.cuda._sleep(40 * 10**9)
    say(torch.cuda.current_stream().query())
    os._exit(0)


def _cycles_in_a_millisecond():
    torch.cuda._sleep(10**6)
    torch.cuda.synchronize()
    began = time.perf_counter()
    torch.cuda._sleep(10**8)
    torch.cuda.synchronize()
    return 10**8 / (1e3 * (time.perf_counter() - began))


def logged(kernels_ms, culprit, profiler="auto"):
    """A logger holds the GIL for 20 ms once a step's kernels are launched. Prints the mean step."""
    cycles = int(_cycles_in_a_millisecond() * float(kernels_ms) / 20)
    value, due = torch.ones(1, device="cuda"), threading.Semaphore(0)

    def log():
        while due.acquire():
            if culprit == "on":
                holding.usleep(20_000)  # CULPRIT

    threading.Thread(target=log, name="logger", daemon=True).start()
    with gilmon.trace(profiler=torch.profiler.profile() if profiler == "own" else profiler) as t:
        began = time.perf_counter()
        for _ in range(40):
            for _ in range(20):
                torch.cuda._sleep(cycles)
            due.release()
            time.sleep(0.0005)
            value.item()  # WAITS
            t.step()
        say(1e3 * (time.perf_counter() - began) / 40)


class Batch:
    def __init__(self, images):
        self.images = torch.stack(images)

    def pin_memory(self):
        self.images = self.images.pin_memory()
        (holding if sys.argv[-1] == "on" else ctypes.CDLL(None)).usleep(20_000)  # CULPRIT
        return self


def stalled_by_pinning(_):
    """The pin-memory thread does as much either way, but with the GIL or without."""
    images = torch.zeros(240, 3, 64, 64)
    options = {"batch_size": 4, "num_workers": 1, "pin_memory": True, "collate_fn": Batch}
    loader = torch.utils.data.DataLoader(images, **options)
    images[:1].cuda().sin().sum().item()
    with gilmon.trace() as t:
        batches = iter(loader)
        next(batches)
        t.step()
        began = time.perf_counter()
        for batch in batches:
            on_gpu = batch.images.cuda(non_blocking=True)
            for _ in range(50):
                on_gpu.sin_()
                time.sleep(0.0005)
            on_gpu.sum().item()
            t.step()
        say(1e3 * (time.perf_counter() - began) / (len(loader) - 1))


def one_rank():
    dist = torch.distributed
    with gilmon.trace(profiler=torch.profiler.profile()):
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        torch.cuda.set_device(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for _ in range(10):
            model(torch.ones(4, 64, device="cuda")).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
        say(gilmon.record.ranks.from_process_group().backend)
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
