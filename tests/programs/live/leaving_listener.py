import time

from staging import say

import gilmon

calls = []
gilmon.listen(lambda *event: (calls.append(1), gilmon.listen(None)))
for _ in range(50):
    time.sleep(0.01)
say(len(calls))
