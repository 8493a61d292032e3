"""The monitors of `gilmon run --monitor`."""

import functools
import sys
from contextlib import ExitStack
from pathlib import Path

from gilmon.errors import GilmonError, ignoring
from gilmon.record import broadcasts
from gilmon.record.children import family
from gilmon.record.monitoring import monitor
from gilmon.record.recorder import recorder


class _Monitor(monitor):
    _gives_way = True


def start(folder: Path, slow_step: float | None, hang_after: float | None, is_sure: bool) -> None:
    """Unless this process `is_sure` to train, it gets a monitor once it joins a process group."""
    stack = ExitStack()
    stack.enter_context(recorder.use(stack.close))
    stack.enter_context(broadcasts.forked.connected(stack.close))
    in_a_child = functools.partial(_in_a_child, folder, slow_step, hang_after)
    stack.enter_context(family.calling_in_children(in_a_child))

    def begin(_: object = None) -> None:
        with ignoring(*[] if is_sure else [GilmonError]):  # The program has a monitor of its own.
            running = _Monitor(folder, slow_step=slow_step, hang_after=hang_after)
            # multiprocessing ends a forked child with os._exit, which skips atexit.
            if not is_sure and (util := sys.modules.get("multiprocessing.util")):
                util.Finalize(None, running.stop, exitpriority=0)

    if is_sure:
        begin()
    else:
        stack.enter_context(broadcasts.joined_process_group.connected(begin))


def _in_a_child(folder: Path, slow_step: float | None, hang_after: float | None, name: str) -> None:
    if not name.startswith("DataLoader worker"):
        start(folder, slow_step, hang_after, is_sure=False)
