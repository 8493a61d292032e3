from staging import stall

import gilmon


def leaf():
    return len("abc")


def generate():
    yield leaf()


def fail():
    raise ValueError


def work():
    for _ in range(100):
        leaf()
    list(generate())
    try:  # noqa: SIM105  (a context manager would add calls)
        fail()
    except ValueError:
        pass


with gilmon.trace(calls=True):
    work()
    stall(work)
