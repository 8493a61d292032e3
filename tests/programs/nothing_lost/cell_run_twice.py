import os

from staging import say

import gilmon

for _ in range(2):
    t = gilmon.trace()
    t.start()
    say(os.path.exists("trace.json"))
t.stop()
with gilmon.trace():
    pass
