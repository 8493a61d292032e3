"""What can be known of the GPUs without touching them.

`torch.cuda.is_available()` already starts the driver. From then on CUDA_VISIBLE_DEVICES is no
longer read, and no forked child can use a GPU.
"""

import os

import torch

# For each runtime that a build of torch can have, the files by which its driver is reached.
_DRIVERS = {
    "cuda": ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg"),
    "hip": ("/dev/kfd", "/dev/dxg"),
    "xpu": ("/dev/dri", "/dev/dxg"),
}


def is_in_use() -> bool:
    modules = (vars(torch).get(kind) for kind in ("cuda", "xpu", "mtia"))
    return any(getattr(module, "_initialized", False) for module in modules)


def is_within_reach() -> bool:
    """Returns whether this build of torch could use one of the machine's GPUs."""
    runtimes = (runtime for runtime in _DRIVERS if getattr(torch.version, runtime, None))
    return is_in_use() or any(os.path.exists(path) for r in runtimes for path in _DRIVERS[r])
