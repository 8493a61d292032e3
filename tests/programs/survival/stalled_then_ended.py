import ctypes
import os
import signal
import sys
import time

from staging import LONG_US, holding, stall

import gilmon

ENDINGS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "crash": lambda: ctypes.string_at(1, 8),
    "_exit": lambda: os._exit(7),
}

with gilmon.trace():
    stall(lambda: holding.usleep(2 * LONG_US), 3)  # CULPRIT
    time.sleep(0.25)
    ENDINGS[sys.argv[1]]()
