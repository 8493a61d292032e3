import multiprocessing
import time

import gilmon

multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True).start()
with gilmon.trace():
    pass
