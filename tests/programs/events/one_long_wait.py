from staging import holding, stall

import gilmon

with gilmon.trace(profiler=None):
    stall(lambda: holding.usleep(200_000))
