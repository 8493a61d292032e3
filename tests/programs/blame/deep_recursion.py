from staging import LONG_US, holding, stall

import gilmon


def dive(depth):
    return dive(depth - 1) if depth else holding.usleep(LONG_US)


with gilmon.trace(profiler=None):
    stall(lambda: dive(900), 3)
