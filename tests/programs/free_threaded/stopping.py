"""`stopping.py HOW`: the main thread collects while "worker" is in a long native call."""

import gc
import sys
import threading
import time
from pathlib import Path

from staging import LONG_US, holding, say

import gilmon


def is_asleep(thread):
    return ") S " in Path(f"/proc/self/task/{thread.native_id}/stat").read_text()


def lag(microseconds):
    calling = threading.Event()

    def call():
        calling.set()
        holding.usleep(microseconds)  # CULPRIT

    thread = threading.Thread(target=call, name="worker")
    thread.start()
    calling.wait()
    while not is_asleep(thread):
        time.sleep(0.001)
    Path("ready").touch()
    gc.collect()
    thread.join()


def monitored():
    with gilmon.monitor(threshold=LONG_US / 4e6) as monitor:
        lag(LONG_US)
        say(monitor.stats())


def hanging():
    with gilmon.trace(profiler=None, hang_after=2):
        lag(4_000_000)


def stuck():
    gilmon.arm()
    lag(10**9)


def killed():
    with gilmon.trace(profiler=None, hang_after=0.3):
        lag(10**9)


def untestable():
    def refuse(event, _):
        if event == "sys._current_exceptions":
            raise RuntimeError("no stop of the world")

    sys.addaudithook(refuse)
    with gilmon.trace(profiler=None) as t:
        lag(LONG_US)
        t.step()


globals()[sys.argv[1]]()
