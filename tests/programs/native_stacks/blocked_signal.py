import ctypes
import signal
import sys

from staging import say, stall

import gilmon

native, pending = ctypes.PyDLL(sys.argv[1]), []
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
with gilmon.trace(profiler=None):
    stall(lambda: (native.spin(30_000), pending.extend(signal.sigpending())), 4)
say(pending)
