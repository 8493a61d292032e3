import os
import time

from staging import holding, stall


def child(ending):
    stall(lambda: holding.usleep(30_000), 3)  # CULPRIT
    if ending == "_exit":
        os._exit(0)
    open("stalled", "w").close()
    if ending != "return":
        time.sleep(60)
