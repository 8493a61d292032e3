"""Brings every rank's summary to rank 0 through torch.distributed's store.

A collective would hang on a rank that has died, or pair up with one of the program's own.
"""

import itertools
import threading
import time
import zlib
from typing import Any

from gilmon.errors import GilmonError, reason_of
from gilmon.record.extension import LOADED_NS
from gilmon.record.ranks import RankInfo

# The TCP store refuses values over 8 MiB.
_PIECE_BYTES = 4 << 20
_POLL_SECONDS = 0.02
# The number of the round keeps a job's successive gatherings apart.
_rounds = itertools.count()


def gather(info: RankInfo, summary: bytes, timeout: float) -> dict[int, bytes]:
    """Returns, on rank 0, the summaries that arrived in time. The other ranks only send theirs."""
    prefix = f"gilmon/{next(_rounds)}"
    deadline = time.monotonic() + timeout
    received = {0: summary} if info.rank == 0 else {}
    errors: list[Exception] = []

    def work() -> None:
        try:
            if info.rank == 0:
                _receive(info, prefix, deadline, received)
            else:
                _send(info.store, f"{prefix}/{info.rank}", zlib.compress(summary))
        except Exception as error:
            errors.append(error)

    # The work runs on a thread, because a call to a store whose host has frozen does not return.
    thread = threading.Thread(target=work, name="gilmon-gather", daemon=True)
    thread.start()
    thread.join(timeout + 2 * _POLL_SECONDS)
    if errors and info.rank == 0 and len(received) == 1:
        raise GilmonError(f"cannot reach the other ranks: {reason_of(errors[0])}.") from errors[0]
    return dict(received)


def _send(store: Any, key: str, data: bytes) -> None:
    offsets = range(0, len(data), _PIECE_BYTES)
    for index, offset in enumerate(offsets):
        store.set(f"{key}/{index}", data[offset : offset + _PIECE_BYTES])
    store.set(key, f"{len(offsets)} {time.time_ns()}")
    store.check([key])  # After this round trip the data has arrived, and this rank can exit.


def _receive(info: RankInfo, prefix: str, deadline: float, received: dict[int, bytes]) -> None:
    store = info.store
    missing = set(range(1, info.world_size or 1))
    while missing and time.monotonic() < deadline:
        for rank in sorted(missing):
            key = f"{prefix}/{rank}"
            count, sent_ns = map(int, store.get(key).split()) if store.check([key]) else (0, 0)
            # The store outlives a restart by torchrun, with whatever the last attempt left in it.
            if sent_ns > LOADED_NS:
                keys = [f"{key}/{index}" for index in range(count)]
                received[rank] = zlib.decompress(b"".join(map(store.get, keys)))
                missing.remove(rank)
                for used in (*keys, key):
                    store.delete_key(used)
        time.sleep(_POLL_SECONDS if missing else 0)
