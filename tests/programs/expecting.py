"""`expecting.py NAME` prints what `gilmon.expect` says of that work, or null."""

import ctypes
import gc
import json
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from staging import beside, busy, holding, say

import gilmon

POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()
NUMBERS = list(range(2_000_000))


def native():
    json.dumps(NUMBERS)  # CULPRIT


def asleep():
    holding.usleep(100_000)  # CULPRIT


def in_a_new_thread():
    thread = threading.Thread(target=asleep)
    thread.start()
    thread.join()


def in_a_pool():
    POOL.submit(asleep).result()


def innocent():
    ctypes.CDLL(None).usleep(50_000)
    zlib.compress(bytes(20_000_000))
    busy(0.2)
    for _ in range(20_000):
        json.dumps([[n] for n in range(10)])


def beside_a_holder():
    time.sleep(0.2)


before = sys.getswitchinterval(), gc.isenabled(), threading.active_count()
with beside(asleep if sys.argv[1] == "beside_a_holder" else bool, "other", 0.01):
    try:
        with gilmon.expect():
            globals()[sys.argv[1]]()
    except AssertionError as error:
        said = str(error)
    else:
        said = None
assert before == (sys.getswitchinterval(), gc.isenabled(), threading.active_count())
say(said)
