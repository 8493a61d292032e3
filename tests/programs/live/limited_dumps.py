from staging import LONG_US, holding, stall

import gilmon

with gilmon.monitor(threshold=0.05):
    stall(lambda: holding.usleep(LONG_US), 6)  # CULPRIT
