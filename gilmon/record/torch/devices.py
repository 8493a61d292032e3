"""What can be known of the GPUs without touching them.

`torch.cuda.is_available()` already starts the driver. From then on CUDA_VISIBLE_DEVICES is no
longer read, and no forked child can use a GPU.
"""

import os
from types import ModuleType

import torch

_KINDS = ("cuda", "xpu", "mtia")
# For each runtime that a build of torch can have, the files by which its driver is reached.
_DRIVERS = {
    "cuda": ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg"),
    "hip": ("/dev/kfd", "/dev/dxg"),
    "xpu": ("/dev/dri", "/dev/dxg"),
}


def modules() -> dict[str, ModuleType]:
    """Returns torch's device modules, such as torch.cuda, that initialise a device on first use."""
    found = {kind: vars(torch).get(kind) for kind in _KINDS}
    return {kind: module for kind, module in found.items() if hasattr(module, "_lazy_init")}  # type: ignore[misc]


def in_use() -> list[str]:
    return [kind for kind, module in modules().items() if module.is_initialized()]


def driver_is_untouched() -> bool:
    """Returns whether this torch has a GPU that the program has not yet begun to use."""
    paths = (
        path
        for runtime, some in _DRIVERS.items()
        if getattr(torch.version, runtime, None)
        for path in some
    )
    return any(map(os.path.exists, paths)) and not in_use()
