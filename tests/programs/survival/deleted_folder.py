import shutil

import gilmon

with gilmon.trace("out/trace.json"):
    shutil.rmtree("out")
