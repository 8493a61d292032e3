import ctypes
import sys
import time

other = ctypes.PyDLL(sys.argv[1])


def other_sees_us():
    before = other.calls()
    time.sleep(0.001)
    return other.calls() > before


def acquisitions(t):
    t.stop()
    return t.report().to_dict()["threads"][0]["acquisitions"]
