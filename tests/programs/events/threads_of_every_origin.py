import ctypes
import sys
import threading

from staging import beside, busy, holding

import gilmon

callback = ctypes.CFUNCTYPE(None)(lambda: holding.usleep(5000))
sys.setswitchinterval(0.001)
with beside(lambda: busy(0.01), "earlier"), gilmon.trace(profiler=None):
    later = threading.Thread(target=lambda: setattr(threading.current_thread(), "name", "renamed"))
    later.start()
    later.join()
    ctypes.CDLL(sys.argv[1]).call_from_native_thread(callback, 50)
