"""`stopping.py HOW`: the main thread collects while "worker" is in a long native call."""

import gc
import sys
from pathlib import Path

from lagging import start_laggard
from staging import LONG_US, say

import gilmon


def lag(microseconds):
    thread = start_laggard(microseconds)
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
