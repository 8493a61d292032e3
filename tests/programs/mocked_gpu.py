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
    """A CUDA build beside a driver. Whatever would start that, or wait for it, is noted."""
    exists, kineto = os.path.exists, torch._C._autograd
    prepare, enable = kineto._prepare_profiler, kineto._enable_profiler
    kinds = torch.profiler.ProfilerActivity
    torch.version.cuda = "13.0"
    os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)
    for name in ("is_available", "synchronize", "current_device", "device_count"):
        setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    torch.cuda._lazy_init = lambda: setattr(torch.cuda, "_initialized", True)
    kineto._supported_activities = lambda: {kinds.CPU, kinds.CUDA}

    def prepare_on_the_cpu(config, activities):
        touched.append(sorted(activity.name for activity in activities))
        prepare(config, {kinds.CPU})

    kineto._prepare_profiler = prepare_on_the_cpu
    kineto._enable_profiler = lambda config, _: enable(config, {kinds.CPU})


def first_use(what):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0)
    optimizer.step()
    pretend()
    with gilmon.trace() as t:
        torch.ones(2).cos()
        t.step()
        touched.append("program")
        if what == "gpu":
            torch.cuda._lazy_init()
        elif what == "optimizer":
            optimizer.step()
        torch.ones(2).sin()
    say(touched)


def muting(library):
    cupti, value = ctypes.CDLL(library, ctypes.RTLD_GLOBAL), torch.ones(2)
    pretend()
    torch.cuda._lazy_init()
    states = []
    with gilmon.trace() as t:
        for ops in (110_000, 40_000, 40_000, 40_000, 10):
            for _ in range(ops):
                value.add_(value)
            states.append(cupti.records_kernels())
            t.step()
    say([states, touched])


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
