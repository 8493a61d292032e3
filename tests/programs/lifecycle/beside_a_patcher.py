import sys
import time

from other_patcher import acquisitions, other, other_sees_us

import gilmon

patched = False
for action in [*sys.argv[2].split(), "start", "stop"]:
    if action == "start":
        t = gilmon.trace().start()
    elif action == "stop":
        time.sleep(0.001)
        assert acquisitions(t) > 0
    else:
        patched = action == "patch"
        getattr(other, action)()
    assert other_sees_us() or not patched
