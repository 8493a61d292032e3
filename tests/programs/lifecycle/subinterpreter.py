import sys

from staging import holding, stall

import gilmon

try:
    import _interpreters as interpreters
except ImportError:
    import _xxsubinterpreters as interpreters

INSIDE = """
import gilmon
try:
    gilmon.trace("sub.json").start()
except gilmon.GilmonError as error:
    print(error, flush=True)
"""

with gilmon.trace():
    other = interpreters.create()
    interpreters.run_string(other, f"import sys; sys.path[:] = {sys.path!r}\n" + INSIDE)
    stall(lambda: holding.usleep(30_000))
interpreters.destroy(other)
