"""Stages a laggard."""

import threading
import time
from pathlib import Path

from staging import holding


def start_laggard(microseconds):
    """Returns a thread named "worker", once that is inside a native call of this length."""
    calling = threading.Event()

    def call():
        calling.set()
        holding.usleep(microseconds)  # CULPRIT

    thread = threading.Thread(target=call, name="worker")
    thread.start()
    calling.wait()
    while ") S " not in Path(f"/proc/self/task/{thread.native_id}/stat").read_text():
        time.sleep(0.001)
    return thread
