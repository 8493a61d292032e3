import os

from staging import holding, stall

import gilmon

with gilmon.trace():
    stall(lambda: holding.usleep(30_000))
    os.makedirs("trace.json/in the way")
