"""Programs for a real GPU: `on_gpu.py NAME`."""

import os
import sys
import time

import torch
from staging import beside, holding, say

import gilmon


def untouched():
    """For `gilmon run`. The variable and the fork work only while the driver has not started."""
    torch.ones(2).sin()
    if os.fork() == 0:
        os._exit(int(torch.ones(1, device="cuda").item()) - 1)
    status = os.wait()[1]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    say([status, torch.cuda.is_initialized(), torch.cuda.is_available()])


def pinned():
    images = torch.randint(255, (96, 3, 512, 512), dtype=torch.uint8)
    loader = torch.utils.data.DataLoader(images, batch_size=4, num_workers=2, pin_memory=True)
    model = torch.nn.Conv2d(3, 8, 3).cuda()
    optimizer, were_pinned = torch.optim.SGD(model.parameters(), lr=0), []
    with gilmon.trace():
        for batch in loader:
            were_pinned.append(batch.is_pinned())
            model(batch.cuda(non_blocking=True).float()).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
    say(all(were_pinned))


def captured():
    """The budget runs out, a step unmutes the profiler, and the trace stops, all in a capture."""
    value, on_cpu, graph = torch.zeros(1, device="cuda"), torch.ones(1), torch.cuda.CUDAGraph()
    t = gilmon.trace().start()
    with torch.cuda.graph(graph):
        value += 1
        for _ in range(110_000):
            on_cpu.add_(1)
        value += 1
        t.step()
        value += 1
        t.stop()
    graph.replay()
    say(value.item())


def unsynchronised():
    torch.ones(1, device="cuda").item()
    with gilmon.trace():
        torch.cuda._sleep(40 * 10**9)
    say(torch.cuda.current_stream().query())
    os._exit(0)


def idle(culprit):
    value = torch.ones(256, 256, device="cuda")
    (value @ value).sum().item()
    with (
        gilmon.trace() as t,
        beside(lambda: culprit == "on" and holding.usleep(20_000), pause=0.01),
    ):  # CULPRIT
        began = time.perf_counter()
        for _ in range(40):
            for _ in range(100):
                value @ value
            torch.cuda.synchronize()
            t.step()
        say(1e3 * (time.perf_counter() - began))


def one_rank():
    dist = torch.distributed
    with gilmon.trace():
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
