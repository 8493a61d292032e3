import glob
import time

from staging import holding, stall

import gilmon

with gilmon.monitor(threshold=0.05):
    stall(lambda: holding.usleep(100_000))
    while not glob.glob("gilmon-dumps/stall-*.gz"):
        time.sleep(0.02)
    stall(lambda: holding.usleep(1_000_000))
