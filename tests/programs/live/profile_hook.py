import sys

from staging import LONG_US, holding, say, stall

import gilmon

seen = []


def hook(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "marked":
        seen.append(1)


def marked():
    pass


if sys.argv[1] == "hook first":
    sys.setprofile(hook)
with gilmon.trace(calls=True):
    if sys.argv[1] == "trace first":
        sys.setprofile(hook)
    marked()
    inside = sys.getprofile() is hook
    stall(lambda: holding.usleep(LONG_US))  # CULPRIT
marked()
say([len(seen), inside, sys.getprofile() is hook])
