"""The kinds of stall. A new kind needs a row here, and a reader in readers.py that finds it."""

import enum
from typing import NamedTuple


class Account(enum.Enum):
    """What a stall's time counts as."""

    # Another thread's work was in the way. That work is blamed, and the verdict is about it.
    WAIT = enum.auto()
    # The thread waited for something to happen. If another thread ended that, it is an edge.
    BLOCK = enum.auto()
    # These three may have waits and blocks inside them.
    COLLECTION = enum.auto()
    FETCH = enum.auto()
    FREEZE = enum.auto()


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


Trait = Account | Needs | Evidence


class Kind(NamedTuple):
    account: Account
    needs: Needs
    evidence: Evidence
    # What a report says of such a block, if it knows the waker and if it does not.
    woken: str
    unwoken: str


KINDS: list[Kind] = []


def _kind(
    account: Account,
    needs: Needs = Needs.TURN,
    evidence: Evidence = Evidence.EXACT,
    woken: str = "waiting for {}",
    unwoken: str = "in a wait that timed out or did not end",
) -> int:
    KINDS.append(Kind(account, needs, evidence, woken, unwoken))
    return len(KINDS) - 1


GIL = _kind(Account.WAIT)
PAUSE = _kind(Account.WAIT)
# These are pauses too. In the first a thread has asked for the world to stop, and waits for that.
STOP_REQUEST = _kind(Account.WAIT)
SPIN = _kind(Account.WAIT)

LOCK = _kind(Account.BLOCK, woken="waiting for a lock that {} held")
# The thread waits for a queue, an event, a future or a join.
SIGNAL = _kind(Account.BLOCK, Needs.RESULT)
LOCK_OR_SIGNAL = _kind(Account.BLOCK, Needs.EITHER)
WORKER = _kind(Account.BLOCK, Needs.RESULT)
CALLBACK = _kind(Account.BLOCK, evidence=Evidence.INFERRED, woken="waiting for {} (inferred)")
ASLEEP = _kind(Account.BLOCK, evidence=Evidence.SAMPLED, unwoken="asleep or in I/O")

COLLECTION = _kind(Account.COLLECTION)
FETCH = _kind(Account.FETCH)
FREEZE = _kind(Account.FREEZE)
