"""Two threads that C has started call back into Python. One of them has named itself."""

import ctypes
import time

import gilmon

libc = ctypes.CDLL(None)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def work(name):
    if name:
        libc.prctl(15, name)  # PR_SET_NAME
    time.sleep(0.6)


with gilmon.trace(profiler=None):
    for name in (None, b"decoder"):
        thread = ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, work, name)
        libc.pthread_join(thread, None)
