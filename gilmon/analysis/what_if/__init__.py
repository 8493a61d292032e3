"""What a job would gain without some of its waits, and what limits that gain."""

from gilmon.analysis.what_if.free_threading import without_the_gil
from gilmon.analysis.what_if.outcome import Limit, Outcome, Removal, Spared, Step, WhatIf

__all__ = ["Limit", "Outcome", "Removal", "Spared", "Step", "WhatIf", "without_the_gil"]
