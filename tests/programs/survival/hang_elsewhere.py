import threading
import time

import gilmon


def deadlocked():
    threading.Event().wait(1.2)


with gilmon.trace(hang_after=0.4) as t:
    time.sleep(0.8)  # Before the first step, no step is no hang.
    thread = threading.Thread(target=deadlocked, name="loader")
    thread.start()
    t.step()
    thread.join()
