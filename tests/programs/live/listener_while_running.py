import threading

from staging import say

import gilmon

arrived = threading.Event()
gilmon.listen(lambda *event: arrived.set())
say(arrived.wait(30))
