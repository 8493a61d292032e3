import ctypes
import threading
import time

from staging import holding, say, stall

import gilmon

events, began = [], time.time_ns()
gilmon.listen(lambda *event: events.append(event))
stall(lambda: holding.usleep(20_000), 5)
getpid = ctypes.CDLL(None).getpid
for _ in range(1000):
    getpid()
gilmon.listen(None)
count = len(events)
time.sleep(0.1)
say([events, count, threading.get_native_id(), began, time.time_ns()])
