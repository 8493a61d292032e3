import sys

from staging import holding, stall

import gilmon

assert "gilmon._native" not in sys.modules
with gilmon.trace(profiler=None):
    stall(lambda: holding.usleep(30_000))
