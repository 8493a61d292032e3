import time

import gilmon

gilmon.listen(lambda *event: time.sleep(1000))
for _ in range(200):
    time.sleep(0.001)
