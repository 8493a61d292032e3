import os
import signal
import sys
import time

from staging import holding, stall

import gilmon

signal.signal(signal.SIGINT, signal.default_int_handler)
with gilmon.trace():
    stall(lambda: holding.usleep(30_000))
    if sys.argv[1] == "ValueError":
        int("x")
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(9)
