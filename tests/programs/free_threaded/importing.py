"""`importing.py MODULE [early]`: imports an extension beside threads, then stalls a victim."""

import importlib
import sys

from staging import LONG_US, beside, busy, holding, say, stall

import gilmon

sys.path.append(".")
if "early" in sys.argv:
    importlib.import_module(sys.argv[1])
with gilmon.trace(profiler=None):
    with beside(lambda: busy(0.001), "first"), beside(lambda: busy(0.001), "second"):
        importlib.import_module(sys.argv[1])  # IMPORT
        busy(0.5)
    stall(lambda: holding.usleep(LONG_US), 3)  # CULPRIT
say(sys._is_gil_enabled())
