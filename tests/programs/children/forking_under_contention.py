import os
import sys

from staging import beside, busy, holding, stall

import gilmon

with gilmon.trace(), beside(lambda: holding.usleep(300), "a"), beside(lambda: busy(0.001), "b"):
    sys.setswitchinterval(1e-4)
    for _ in range(30):
        if os.fork() == 0:
            stall(lambda: holding.usleep(1000))
            os._exit(0)
        assert os.wait()[1] == 0
