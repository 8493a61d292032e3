import sys

from staging import say

import gilmon

sys.modules["torch"] = sys.modules["gilmon._native"] = None
try:
    gilmon.trace().start()
except gilmon.GilmonError as error:
    say([str(error), gilmon.load("trace.json", victim="Main").to_dict()["verdict"]])
