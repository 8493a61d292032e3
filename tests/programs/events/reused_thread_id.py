import threading
import time

from staging import holding, say

import gilmon


def run(name):
    thread = threading.Thread(target=holding.usleep, args=(5000,), name=name)
    thread.start()
    thread.join()
    time.sleep(0.02)
    return thread.native_id


with gilmon.trace(profiler=None):
    first = run("first")
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write(str(first - 1))
    assert run("second") == first
say(first)
