import sys
import threading

import torch
from staging import busy
from torch.profiler import profile

import gilmon

x = torch.ones(64)


def profile_here():
    with profile() as theirs:
        x.sin()
    theirs.export_chrome_trace("theirs.json")


with gilmon.trace():
    x.tan()
    thread = threading.Thread(target=profile_here)
    thread.start()
    while thread.is_alive():
        if sys.argv[1] == "busy":
            busy(0.01)
        else:
            thread.join()
with gilmon.trace("again.json"):
    x.cos()
