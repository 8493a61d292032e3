from staging import holding, stall

import gilmon

stall(lambda: holding.usleep(30_000))
with gilmon.trace("inner.json"):
    stall(lambda: holding.usleep(30_000), 2)
