import os

from other_patcher import other
from staging import say

import gilmon

t = gilmon.trace().start()
other.patch()
t.stop()
other.stop_forwarding()
os.remove("trace.json")
try:
    gilmon.trace().start()
except gilmon.GilmonError as error:
    say(str(error))
