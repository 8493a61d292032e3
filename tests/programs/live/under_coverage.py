import gilmon


def covered():
    return 1


with gilmon.trace(calls=True):
    covered()
