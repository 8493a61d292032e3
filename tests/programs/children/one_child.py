import os
import sys

from stalling_child import child

import gilmon

with gilmon.trace():
    if os.fork() == 0:
        if os.fork() == 0:
            child("_exit")
        os.wait()
        sys.exit()  # Through the parent's `with`, and its atexit handlers.
    os.wait()
