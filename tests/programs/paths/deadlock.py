"""Two threads take two locks in opposite orders: `deadlock.py with|rlock|steps`."""

import sys
import threading
import time

import gilmon

how = sys.argv[1]
first, second, free = (threading.RLock() if how == "rlock" else threading.Lock() for _ in range(3))
both_have_one = threading.Barrier(2)


def take(mine, theirs):
    if how == "rlock":
        mine.acquire()
        both_have_one.wait()
        theirs.acquire()
    with mine:
        both_have_one.wait()
        with theirs:
            pass


def look_on():
    """It has had one of the locks, which is still among the leftovers on its stack."""
    with free, first:
        pass
    threading.Event().wait()


with gilmon.trace(profiler=None, hang_after=0.3) as t:
    for name, target, args in (
        ("onlooker", look_on, ()),
        ("saver", take, (first, second)),
        ("loader", take, (second, first)),
    ):
        threading.Thread(target=target, args=args, name=name, daemon=True).start()
        time.sleep(0.05)
    if how == "steps":
        t.step()
    time.sleep(1.5)
