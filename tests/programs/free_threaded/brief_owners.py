"""Short-lived threads queue at one lock, among idle ones that slow the search for its owner."""

import threading
import time

import gilmon

lock, done = threading.Lock(), threading.Event()


def take_turn():
    with lock:
        time.sleep(0.003)


for _ in range(100):
    threading.Thread(target=done.wait).start()
with gilmon.trace(profiler=None):
    for _ in range(30):
        threads = [threading.Thread(target=take_turn) for _ in range(10)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
done.set()
