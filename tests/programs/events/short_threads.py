import threading
import time

import gilmon

with gilmon.trace(profiler=None):
    for wave in range(30):
        threads = [
            threading.Thread(target=time.sleep, args=(0.002,), name=f"t{wave}-{i}")
            for i in range(100)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
