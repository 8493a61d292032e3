import sys

from staging import holding, say, stall

import gilmon

with gilmon.trace() as t:
    stall(lambda: holding.usleep(30_000))
    sys.executable = "/nowhere/python"
say(t.report().to_dict()["verdict"])
