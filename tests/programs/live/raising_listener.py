import time

from staging import say

import gilmon

calls = []
gilmon.listen(lambda *event: calls.append(1) or 1 / 0)
for _ in range(50):
    time.sleep(0.001)
gilmon.listen(None)
say(len(calls))
