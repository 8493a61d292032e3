import os
import time

from staging import LONG_US, holding, stall


def child(ending):
    stall(lambda: holding.usleep(LONG_US), 3)  # CULPRIT
    if ending == "_exit":
        os._exit(0)
    open("stalled", "w").close()
    if ending != "return":
        time.sleep(60)
