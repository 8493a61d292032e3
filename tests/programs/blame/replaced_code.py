"""Code that the sampler knows well is freed, and new code at its address holds the GIL at once."""

import itertools
import time

from staging import holding, stall

import gilmon

numbers = itertools.count(1)
template = compile("usleep(microseconds)", "", "exec")


def run(name, holds, microseconds):
    code = template.replace(co_filename=name)
    for _ in range(holds):
        time.sleep(0.0005)
        exec(code, {"usleep": holding.usleep, "microseconds": microseconds})


def act():
    number = next(numbers)
    for arguments in ((f"<old {number}>", 150, 3000), (f"<new {number}>", 1, 300_000)):
        run(*arguments)


with gilmon.trace(profiler=None):
    stall(act, 4)
