"""Forty code objects each hold the GIL once and are freed.

A busy machine can keep the sampler or the victim off the CPU for all of a short hold. So each hold
lasts until the victim waits and the sampler has slept ten times, which it does after each sample.
"""

import ctypes
import itertools
import os
import platform
import re
import sys
import threading
from pathlib import Path

from staging import holding, stall

import gilmon

# One line that calls no Python function, so that every sample has the same innermost frame.
SLEEPS = "(holding.pread(status, text, len(text), start), int(sleeps.search(text.value)[1]))[1]"
HOLD = f"while {SLEEPS} < goal: holding.usleep(1000)"
names = {
    "holding": holding,
    "text": ctypes.create_string_buffer(16384),
    "start": ctypes.c_long(0),
    "sleeps": re.compile(rb"\nvoluntary_ctxt_switches:\s+(\d+)"),
}
numbers = itertools.count(1)
FUTEX = {"x86_64": b"202 ", "aarch64": b"98 "}[platform.machine()]


def hold_until_the_victim_waits():
    (victim,) = (thread for thread in threading.enumerate() if thread.name == "victim")
    descriptor = holding.open(b"/proc/self/task/%d/syscall" % victim.native_id, os.O_RDONLY)
    text = ctypes.create_string_buffer(256)
    while not text.value.startswith(FUTEX):
        holding.usleep(100)
        holding.pread(descriptor, text, len(text), names["start"])
    holding.close(descriptor)


def sampler():
    """A thread names itself once it runs."""
    while True:
        for task in Path("/proc/self/task").iterdir():
            if (task / "comm").read_text() == "gilmon-sampler\n":
                return task


def act():
    number = next(numbers)
    code = compile("\n" * number + HOLD, f"<made {number}>", "exec")
    hold_until_the_victim_waits()
    names["goal"] = eval(SLEEPS, names) + 10
    exec(code, names)


sys.setswitchinterval(60)
with gilmon.trace(profiler=None):
    names["status"] = os.open(sampler() / "status", os.O_RDONLY)
    stall(act, 40)
