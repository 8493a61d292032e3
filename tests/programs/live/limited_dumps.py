from staging import LONG_US, holding, stall

import gilmon

with gilmon.monitor(threshold=0.05):
    # The dump has only the first of these.
    stall(lambda: holding.usleep(3 * LONG_US), 3)  # CULPRIT
