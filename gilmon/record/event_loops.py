"""Has the native core watch asyncio's and uvloop's loops, once the program imports them."""

import contextlib
import sys
from collections.abc import Iterator

from gilmon.record.extension import native
from gilmon.record.faults import contained
from gilmon.record.patches import when_imported

_LOSS = "the freezes of event loops"


def _watch_asyncio() -> None:
    with contained(_LOSS):
        # gevent and eventlet replace names in these modules, but not the modules.
        select = sys.modules["select"]
        socket = sys.modules["_socket"]
        run_once = sys.modules["asyncio.base_events"].BaseEventLoop._run_once
        native.watch_asyncio(select, socket, run_once.__code__)


def _watch_uvloop() -> None:
    with contained(_LOSS):
        native.watch_uvloop(sys.modules["uvloop.loop"])


@contextlib.contextmanager
def watched() -> Iterator[None]:
    with when_imported("asyncio", _watch_asyncio), when_imported("uvloop", _watch_uvloop):
        yield
