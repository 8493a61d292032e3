import os
import time

if os.fork() == 0:
    os.closerange(0, 3)
    os.execv("/bin/sleep", ["sleep", "60"])
time.sleep(0.3)
