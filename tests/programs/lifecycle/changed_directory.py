import os

import gilmon

with gilmon.trace("a/b/trace.json.gz"):
    os.chdir("/")
