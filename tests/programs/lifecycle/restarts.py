import sys
import time

from staging import beside, busy, holding

import gilmon

with beside(lambda: busy(0.001), "a"), beside(lambda: holding.usleep(500), "b"):
    sys.setswitchinterval(1e-4)
    for _ in range(10):
        with gilmon.trace():
            time.sleep(0.02)
