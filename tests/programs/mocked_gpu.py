"""A machine that seems to have GPUs: `mocked_gpu.py NAME [ARGUMENT...]`."""

import ctypes
import os
import sys
import time

import torch
from staging import beside, holding, say

import gilmon

touched = []


def pretend():
    """A CUDA build beside a driver. Whatever would start that, or a profiler, is noted."""
    exists, kineto = os.path.exists, torch._C._autograd
    torch.version.cuda = "13.0"
    os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)
    for name in ("is_available", "synchronize", "current_device", "device_count"):
        setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    kineto._prepare_profiler = kineto._enable_profiler = lambda *_: touched.append("profiler")


def beside_a_driver():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0)
    optimizer.step()
    pretend()
    with gilmon.trace():
        for _ in range(3):
            optimizer.step()
    say(touched)


def device_threads(library, marks):
    """torch's real autograd engine starts a thread for each device that it is told of."""
    ctypes.CDLL(library)
    model = torch.nn.Linear(8, 8)
    with gilmon.trace(profiler=None) as t, beside(lambda: holding.usleep(10_000), pause=0.005):
        for _ in range(60):
            model(torch.randn(4, 8)).sum().backward()
            time.sleep(0.002)
            if marks == "steps":
                t.step()


def backend(name, device):
    """A group that calls itself `name`. The program chooses its device only afterwards."""
    dist = torch.distributed
    with gilmon.trace(profiler=None) as t:
        if name != "none":
            dist.get_backend = lambda group=None: name
        dist.get_world_size = lambda group=None: 2
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        torch.cuda._initialized = device == "gpu"
        t.step()
        dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
