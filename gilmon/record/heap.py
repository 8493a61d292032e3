"""What the program has done to its garbage collector."""

import gc

# Some versions of Python freeze a few hundred objects of their own.
_PYTHONS_OWN_FROZEN = 2000


def has_frozen_objects() -> bool:
    return gc.get_freeze_count() > _PYTHONS_OWN_FROZEN
