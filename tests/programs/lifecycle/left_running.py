import sys
import threading
import time

from staging import busy

import gilmon

gilmon.trace().start()
gilmon.monitor(threshold=None)
gilmon.listen(lambda *_: time.sleep(0.01))
sys.setswitchinterval(1e-4)
for action in (lambda: busy(60), lambda: [time.sleep(0) for _ in range(10**8)]):
    threading.Thread(target=action, daemon=True).start()
time.sleep(0.1)
