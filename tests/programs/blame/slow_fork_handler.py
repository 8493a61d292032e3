import os

from staging import holding, stall

import gilmon

os.register_at_fork(before=lambda: holding.usleep(80_000))  # CULPRIT


def fork():
    if os.fork() == 0:
        os._exit(0)
    os.wait()


with gilmon.trace(profiler=None):
    stall(fork, 4)
