"""Calls and generators that are over sooner than a stack can be read."""

from staging import stall

import gilmon


def first(number):
    return number + 1


def second(number):
    return number - 1


def numbers(count):
    for number in range(count):  # noqa: UP028
        yield number


def work():
    table, number = {"key": 1}, 0
    for _ in range(400_000):
        number = first(number)
        number += table["key"]
        number = second(number)
    return sum(numbers(2_000_000))


with gilmon.trace(profiler=None):
    stall(work, 6)
