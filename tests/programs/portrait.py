"""Takes the state of the process before its first trace, during it and afterwards.

`portrait.py [torch]` prints what differed during the trace, and what differed after it.
"""

import gc
import multiprocessing.process  # noqa: F401
import os
import pathlib
import signal
import sys
import time
import types
import warnings

from staging import busy, say, stall

import gilmon


def attributes(modules):
    """The functions and properties of these modules, and of the classes defined in them."""
    found = {}
    for name, module in modules.items():
        owners = {name: module}
        for value in list(vars(module).values()):
            if issubclass(type(value), type) and name in (value.__module__, "torch.distributed"):
                owners[f"{name}.{value.__name__}"] = value
        for prefix, owner in owners.items():
            for key, value in list(vars(owner).items()):
                if callable(value) or type(value) is property:
                    found[f"{prefix}.{key}"] = value
    return found


def surroundings():
    status = pathlib.Path("/proc/self/status").read_text().splitlines()
    maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
    timers = pathlib.Path("/proc/self/timers")
    return {
        "threads": [line for line in status if line.startswith("Threads")],
        "signals": [line for line in status if line.startswith(("SigBlk", "SigIgn", "SigCgt"))],
        "descriptors": os.listdir("/proc/self/fd"),
        "protection": [m for m in maps if m.rpartition("/")[2].startswith(("python", "libpython"))],
        "timers": timers.exists() and timers.read_text(),
        "gc.callbacks": list(gc.callbacks),
        "sys.meta_path": list(sys.meta_path),
        "sys.path": list(sys.path),
        "profile hook": sys.getprofile(),
        "warnings.filters": list(warnings.filters),
        "environment": dict(os.environ),
    }


def main():
    if "torch" in sys.argv:
        import torch

        # Kineto's first use leaves a thread behind, whoever uses it.
        with torch.autograd.profiler.profile(use_kineto=True):
            pass
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    # libc sets up a signal of its own when a process starts its first thread.
    stall(int)
    time.sleep(0.1)
    modules = {n: m for n, m in sys.modules.items() if type(m) is types.ModuleType}
    modules = {name: m for name, m in modules.items() if not name.startswith("gilmon")}
    first, around = attributes(modules), surroundings()

    def changes():
        now = attributes(modules)
        changed = [name for name, value in first.items() if now.get(name) is not value]
        return changed + [name for name, value in surroundings().items() if around[name] != value]

    with gilmon.trace(calls=True, hang_after=60), gilmon.monitor(threshold=None):
        gilmon.listen(lambda *_: None)
        stall(lambda: busy(0.02))
        gilmon.listen(None)
        signal.signal(signal.SIGTERM, print)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        during = changes()
    time.sleep(0.1)
    say([during, changes()])


if __name__ == "__main__":
    main()
