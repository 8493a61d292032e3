import os
import sys

from staging import beside, busy

import gilmon

sys.setswitchinterval(1e-6)
with gilmon.trace(profiler=None), beside(int, "a"), beside(int, "b"), beside(os.getcwd, "c"):
    busy(0.3)
