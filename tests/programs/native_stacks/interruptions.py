import ctypes
import sys

from staging import say, stall

import gilmon

native, counts = ctypes.PyDLL(sys.argv[1]), []
with gilmon.trace(profiler=None):
    stall(lambda: counts.append(native.count_interruptions(200)), 15)
say(counts)
