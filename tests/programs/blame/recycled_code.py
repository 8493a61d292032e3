import itertools

from staging import holding, stall

import gilmon

numbers = itertools.count(1)


def act():
    number = next(numbers)
    source = "\n" * number + "holding.usleep(8000)"
    exec(compile(source, f"<made {number}>", "exec"), {"holding": holding})


with gilmon.trace(profiler=None):
    stall(act, 40)
