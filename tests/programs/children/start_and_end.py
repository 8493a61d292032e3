import multiprocessing
import os
import sys
import time

from stalling_child import child

import gilmon

if __name__ == "__main__":
    process = multiprocessing.get_context(sys.argv[1]).Process(
        target=child, args=(sys.argv[2],), name="kid", daemon=True
    )
    with gilmon.trace():
        process.start()
        while process.is_alive() and not os.path.exists("stalled"):
            time.sleep(0.01)
        if sys.argv[2] == "terminate":
            time.sleep(0.25)
            process.terminate()
        if sys.argv[2] != "outlive":
            process.join()
