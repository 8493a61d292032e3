import os
import time

from staging import holding, stall

import gilmon

with gilmon.monitor(threshold=0.05, min_interval=0, max_dumps=2):
    for _ in range(4):
        earlier = set(os.listdir("gilmon-dumps"))
        stall(lambda: holding.usleep(80_000))
        while set(os.listdir("gilmon-dumps")) <= earlier or any(
            n[0] == "." for n in os.listdir("gilmon-dumps")
        ):
            time.sleep(0.02)
