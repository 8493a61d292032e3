import sys

from staging import LONG_US, holding, say, stall

import gilmon

gilmon.listen(print)
with gilmon.trace(hang_after=5, calls="calls" in sys.argv) as t, gilmon.monitor() as monitor:
    gilmon.listen(None)
    stall(lambda: holding.usleep(LONG_US), 3)  # CULPRIT
    t.step()
    monitor.stats()
say(sys._is_gil_enabled())
