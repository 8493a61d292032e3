import os
import sys
import warnings

from staging import beside, say

import gilmon


def warns():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if os.fork() == 0:
            os._exit(0)
    os.wait()
    return bool(caught)


with gilmon.trace(), gilmon.monitor():
    alone = warns()
    with beside(int, pause=0.01):
        say([alone, warns() == (sys.version_info >= (3, 12))])
