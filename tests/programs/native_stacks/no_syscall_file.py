import os
import tempfile

from staging import holding, say, stall

import gilmon

folder = tempfile.mkdtemp()
with gilmon.trace(f"{folder}/warm-up.json"):
    pass  # Imports all that recording needs while it can still be read.
if os.geteuid() == 0:
    os.chown(folder, 65534, 65534)
    os.setuid(65534)
assert holding.prctl(4, 0, 0, 0, 0) == 0  # PR_SET_DUMPABLE, as a setuid program has it.
with gilmon.trace(f"{folder}/trace.json", profiler=None):
    stall(lambda: holding.usleep(30_000), 4)
say(folder)
