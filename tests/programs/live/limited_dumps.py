from staging import holding, stall

import gilmon

with gilmon.monitor(threshold=0.05):
    stall(lambda: holding.usleep(80_000), 10)  # CULPRIT
