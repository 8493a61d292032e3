import ctypes
import sys

from staging import holding, stall

import gilmon

assert ctypes.CDLL(sys.argv[1]).forbid_process_vm_readv() == 0  # So we have a pipe too.
with gilmon.trace():
    stall(lambda: holding.usleep(20_000))
    for descriptor in range(3, 64):
        holding.close(descriptor)
    files = [holding.creat(f"own{index}".encode(), 0o600) for index in range(8)]
    stall(lambda: holding.usleep(100_000), 2)  # CULPRIT
