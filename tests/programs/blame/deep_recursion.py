from staging import holding, stall

import gilmon


def dive(depth):
    return dive(depth - 1) if depth else holding.usleep(30_000)


with gilmon.trace(profiler=None):
    stall(lambda: dive(900), 3)
