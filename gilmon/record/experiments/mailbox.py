"""Passes messages between the ranks through torch.distributed's store.

Only a thread of ours calls the store, and it never waits there. So a rank or a store that has died
costs the others no more than their experiments.
"""

import json
import time
from collections import deque
from typing import Any

from gilmon.errors import ignoring
from gilmon.record.extension import LOADED_NS
from gilmon.record.helper_thread import HelperThread

_POLL_SECONDS = 0.03
# All ranks together ask the store no more often than this in a second.
_MOST_POLLS = 2000
_STOP_SECONDS = 0.2


class Mailbox:
    def __init__(self, store: Any, prefix: str, ranks: int) -> None:
        self.received: dict[str, Any] = {}
        self._store = store
        self._prefix = prefix
        self._pause = max(_POLL_SECONDS, ranks / _MOST_POLLS)
        self._outgoing: deque[tuple[str, Any]] = deque()
        self._wanted: list[str] = []
        self._next_poll = 0.0
        self._thread = HelperThread(self._exchange)
        self._thread.start("gilmon-ranks")

    def send(self, key: str, message: Any) -> None:
        self._outgoing.append((key, message))
        self._thread.channel.wake()

    def ask_for(self, keys: list[str]) -> None:
        """Those that have been sent will be in `received` some time later."""
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + self._pause
            self._wanted = keys
            self._thread.channel.wake()

    def close(self) -> None:
        self._thread.stop(_STOP_SECONDS)

    def _exchange(self) -> None:
        with ignoring(Exception):  # The store's host has gone.
            while self._outgoing:
                key, message = self._outgoing.popleft()
                self._store.set(self._prefix + key, json.dumps([time.time_ns(), message]))
            wanted, self._wanted = self._wanted, []
            for key in wanted:
                if key not in self.received and self._store.check([self._prefix + key]):
                    sent_ns, message = json.loads(self._store.get(self._prefix + key))
                    # The store outlives a restart by torchrun.
                    if sent_ns > LOADED_NS:
                        self.received[key] = message
