import os
import subprocess

import gilmon

for name, children in (("without.json", False), ("subprocess.json", True)):
    with gilmon.trace(name, children=children):
        if children:
            subprocess.run(["true"], preexec_fn=os.getpid, check=True)
        elif os.fork() == 0:
            os._exit(len(os.listdir("/proc/self/task")) - 1)
        else:
            assert os.wait()[1] == 0
