import os
import sys

import gilmon

os.environ["PYTHONHOME"] = "/nowhere"
sys.stderr = open(os.devnull, "wb")  # noqa: SIM115
with gilmon.trace():
    pass
