"""The kinds of stall. A new kind needs a row here, and a reader in readers.py that finds it."""

import enum
from typing import Any, NamedTuple


class Account(enum.Enum):
    """What a stall's time counts as."""

    # Another thread's work was in the way. That work is blamed, and the verdict is about it.
    WAIT = enum.auto()
    # The GIL or the collector cost the thread time, though it did not wait for the GIL. That is
    # blamed and counts for the verdict as a wait does, but is in no figure of waits.
    DELAY = enum.auto()
    # The thread waited for something to happen. If another thread ended that, it is an edge.
    BLOCK = enum.auto()
    # These three may have waits and blocks inside them.
    COLLECTION = enum.auto()
    FETCH = enum.auto()
    FREEZE = enum.auto()
    # The trainer was seen at work in a slow step, which is no stall but may explain one.
    WORK = enum.auto()


class Needs(enum.Enum):
    """What a blocked thread needs of its waker."""

    # At another moment it might have passed without waiting, as at a lock.
    TURN = enum.auto()
    # It cannot go on before the waker has done its work, however early it comes.
    RESULT = enum.auto()
    # The recording cannot tell which, so an estimate is a range that has both.
    EITHER = enum.auto()


class Evidence(enum.Enum):
    EXACT = enum.auto()
    INFERRED = enum.auto()
    SAMPLED = enum.auto()
    # Nothing shows it, and nothing rules it out. It counts only for the most that the GIL cost.
    SUSPECTED = enum.auto()


Trait = Account | Needs | Evidence


class Kind(NamedTuple):
    account: Account
    # A report says that a wait is lost to this, and gives this advice if there is any.
    obstacle: str = ""
    advice: str = ""
    needs: Needs = Needs.TURN
    evidence: Evidence = Evidence.EXACT
    # It says this of a block if it knows the waker, and the next if it does not.
    woken: str = "waiting for {}"
    unwoken: str = "in a wait that timed out or did not end"


KINDS: list[Kind] = []


def _kind(account: Account, **traits: Any) -> int:
    KINDS.append(Kind(account, **traits))
    return len(KINDS) - 1


GIL = _kind(Account.WAIT, obstacle="the GIL")
PAUSE = _kind(Account.WAIT, obstacle="pauses")
# In the first of these a thread has asked for the world to stop, and waits for that.
STOP_REQUEST = _kind(Account.WAIT, obstacle="pauses")
SPIN = _kind(Account.WAIT, obstacle="pauses")

LONG_COLLECTION = _kind(Account.DELAY, obstacle="garbage collection")
# The thread was ready to run, but the holder of the GIL had its core.
QUEUED = _kind(Account.DELAY, obstacle="the GIL")

LOCK = _kind(Account.BLOCK, woken="waiting for a lock that {} held")
# The thread waits for a queue, an event, a future or a join.
SIGNAL = _kind(Account.BLOCK, needs=Needs.RESULT)
LOCK_OR_SIGNAL = _kind(Account.BLOCK, needs=Needs.EITHER)
WORKER = _kind(Account.BLOCK, needs=Needs.RESULT)
CALLBACK = _kind(Account.BLOCK, evidence=Evidence.INFERRED, woken="waiting for {} (inferred)")
CHANNEL = _kind(
    Account.BLOCK,
    needs=Needs.RESULT,
    evidence=Evidence.INFERRED,
    woken="waiting for {} (inferred)",
)
SUSPECTED = _kind(Account.BLOCK, evidence=Evidence.SUSPECTED, woken="perhaps waiting for {}")
TICK = _kind(Account.BLOCK, evidence=Evidence.INFERRED, unwoken="waiting for its next tick")
ASLEEP = _kind(Account.BLOCK, evidence=Evidence.SAMPLED, unwoken="asleep or in I/O")
RANKS = _kind(Account.BLOCK, evidence=Evidence.SAMPLED, unwoken="waiting for another rank")
DEVICE = _kind(Account.BLOCK, unwoken="waiting for the GPU")

COLLECTION = _kind(Account.COLLECTION)
FETCH = _kind(Account.FETCH)
FREEZE = _kind(Account.FREEZE)
WORK = _kind(Account.WORK)
