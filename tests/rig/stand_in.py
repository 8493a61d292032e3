"""What a program can set on the stand-in device, and ask of it."""

import ctypes
import os
from collections import Counter

_driver = ctypes.PyDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"))
_driver.rig_calls.restype = ctypes.c_char_p


def set_kernel_time(microseconds):
    """For kernels launched or captured from now on. It starts as GILMON_RIG_KERNEL_US, or 10."""
    _driver.rig_set_kernel_ns(ctypes.c_int64(round(1000 * microseconds)))


def set_collective_time(microseconds):
    """Counted from the last rank's arrival. It starts as GILMON_RIG_COLLECTIVE_US, or 50."""
    _driver.rig_set_collective_ns(ctypes.c_int64(round(1000 * microseconds)))


def calls(prefix=""):
    """Counts all of CUPTI, every stub, and whatever launches, copies, allocates or waits."""
    rows = map(str.split, _driver.rig_calls().decode().splitlines())
    return Counter({name: int(count) for name, count in rows if name.startswith(prefix)})
