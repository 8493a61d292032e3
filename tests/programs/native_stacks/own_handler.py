import ctypes
import signal
import sys

from staging import LONG_US, say, stall

import gilmon

native, calls = ctypes.PyDLL(sys.argv[1]), []


def install():
    return signal.signal(signal.SIGURG, lambda *_: calls.append(1))


if sys.argv[2] == "before":
    install()
with gilmon.trace(profiler=None):
    if sys.argv[2] == "during":
        install()
    stall(lambda: native.spin(LONG_US), 4)  # CULPRIT
spurious = len(calls)
signal.raise_signal(signal.SIGURG)
say([spurious, len(calls)])
