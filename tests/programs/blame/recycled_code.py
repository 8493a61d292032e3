"""Forty code objects each hold the GIL once and are freed.

A busy machine can keep the sampler off the CPU for all of a short hold. So each hold lasts until
the sampler has slept ten times, which it does after each sample.
"""

import ctypes
import itertools
import os
import re
import sys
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


def act():
    number = next(numbers)
    code = compile("\n" * number + HOLD, f"<made {number}>", "exec")
    names["goal"] = eval(SLEEPS, names) + 10
    exec(code, names)


sys.setswitchinterval(60)
with gilmon.trace(profiler=None):
    tasks = Path("/proc/self/task").iterdir()
    (sampler,) = (task for task in tasks if (task / "comm").read_text() == "gilmon-sampler\n")
    names["status"] = os.open(sampler / "status", os.O_RDONLY)
    stall(act, 40)
