import ctypes
import errno
import sys

from staging import beside, holding, say

import gilmon

check, api = ctypes.PyDLL(sys.argv[1]).errno_after_releasing, ctypes.pythonapi
with gilmon.trace(), beside(lambda: holding.usleep(300), pause=0.002):
    say(
        all(
            check(api.PyEval_SaveThread, api.PyEval_RestoreThread) == errno.ENOTTY
            for _ in range(200_000)
        )
    )
