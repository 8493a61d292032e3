import ctypes
import sys

from staging import stall

import gilmon

with gilmon.trace(hang_after=0.3):
    stall(lambda: ctypes.PyDLL(sys.argv[1]).spin(1_000_000))
