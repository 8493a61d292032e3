from staging import stall

import gilmon

numbers = list(range(5000))


def act():
    for _ in range(20):
        sum(numbers)  # CULPRIT


with gilmon.trace(calls=True):
    stall(act, 300, 0.0003)
