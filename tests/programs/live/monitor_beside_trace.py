import time

from staging import beside, holding, say

import gilmon

with gilmon.monitor(threshold=None) as monitor, gilmon.trace():
    with beside(lambda: holding.usleep(10_000), pause=0.003):
        for _ in range(50):
            time.sleep(0.002)
    first, second = monitor.stats(), monitor.stats()
say([first, second])
