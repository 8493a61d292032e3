"""Checks on the arguments of the public functions."""

from gilmon.errors import GilmonError

# In seconds this is thirty years, and still fits the native core's nanoseconds.
_LARGEST = 1e9


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise GilmonError(f"{name} must be a positive number, not {value!r}.")
    return min(value, _LARGEST)
