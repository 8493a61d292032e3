"""Marks optimizer steps, batches and collectives, so that a job is explained without
torch.profiler."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from gilmon.activities import Activity
from gilmon.record import broadcasts, ranks
from gilmon.record.extension import native
from gilmon.record.faults import contained
from gilmon.record.patches import patched
from gilmon.record.torch.groups import Groups

_COLLECTIVES = "the time in collectives"
_WORKERS = "which worker a batch was awaited from"


class Marker(Protocol):
    is_distributed: bool

    def mark_step(self, optimizer: object, forward_ops: int) -> None: ...


def _optimizer_hook(marker: Marker) -> Callable[..., None]:
    is_compiling, count_forward_ops = torch.compiler.is_compiling, torch.autograd._get_sequence_nr

    def mark(optimizer: object) -> None:
        marker.mark_step(optimizer, count_forward_ops())

    mark_outside_the_graph = vars(torch)["_disable_dynamo"](mark)

    def after_step(optimizer: object, _arguments: object, _keywords: object) -> None:
        if not is_compiling():
            mark(optimizer)
        # torch's own optimizers break the graph here anyway. Another may be compiled whole.
        elif type(optimizer).__module__.startswith("torch.optim."):
            mark_outside_the_graph(optimizer)

    return after_step


def _through(
    caller: Callable[..., Any], how: object, owner: Any, name: str, loss: str
) -> contextlib.AbstractContextManager[bool]:
    """Patches a function so that the native core's `caller` calls it, which adds no frame."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        marked = functools.update_wrapper(functools.partial(caller, how, function), function)
        return native.as_method(marked) if isinstance(owner, type) else marked

    return patched(owner, name, wrap, loss)


def _timed(owner: Any, name: str, kind: int, loss: str) -> contextlib.AbstractContextManager[bool]:
    return _through(native.call_timed, int(kind), owner, name, loss)


def _awaited_worker(batches: Any) -> int:
    with contained(_WORKERS):
        # Persistent workers are also waited for between epochs, when no batch is owed.
        if task := batches._task_info.get(batches._rcvd_idx):
            return int(batches._workers[task[0]].pid)
    return 0


@contextlib.contextmanager
def _workers_marked() -> Iterator[None]:
    data: Any = torch.utils.data
    batches = data.dataloader._MultiProcessingDataLoaderIter
    with (
        _through(native.call_awaiting, _awaited_worker, batches, "_get_data", _WORKERS),
        # For the rest of its time the pin-memory thread waits for the workers.
        _timed(data._utils.pin_memory, "pin_memory", Activity.PINNING, _WORKERS),
    ):
        yield


@contextlib.contextmanager
def installed(marker: Marker) -> Iterator[None]:
    with ExitStack() as stack:
        with contained("the optimizer's steps"):
            register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
            stack.callback(register(_optimizer_hook(marker)).remove)
        with contained("the time spent getting batches"):
            iterator = torch.utils.data.dataloader._BaseDataLoaderIter
            stack.enter_context(
                _timed(iterator, "__next__", Activity.DATA, "the time spent getting batches")
            )
        with contained(_WORKERS):
            stack.enter_context(_workers_marked())
        if torch.distributed.is_available():
            stack.enter_context(_collectives_marked(marker))
        yield


def _waiting_calls() -> list[tuple[Any, str, int]]:
    """Returns the calls in which a rank waits for the others. all_reduce and its kin are not among
    them, because torch.compile knows those by identity; they wait through Work.wait."""
    dist: Any = torch.distributed
    return [
        (torch.autograd, "_engine_run_backward", Activity.BACKWARD),
        (dist.Work, "wait", Activity.COLLECTIVE),
        (dist, "_broadcast_coalesced", Activity.COLLECTIVE),  # DDP's buffers, before each forward.
        (dist.Reducer, "_rebuild_buckets", Activity.COLLECTIVE),
        (dist.ProcessGroup, "barrier", Activity.BARRIER),
    ]


@contextlib.contextmanager
def _collectives_marked(marker: Marker) -> Iterator[None]:
    """Marks the collectives from the moment that there is a process group."""
    with ExitStack() as stack:

        def mark_collectives() -> None:
            if not marker.is_distributed:
                marker.is_distributed = True
                stack.callback(setattr, marker, "is_distributed", False)
                groups = Groups()
                for owner, name, kind in _waiting_calls():
                    stack.enter_context(_timed(owner, name, kind, _COLLECTIVES))
                    if kind != Activity.BARRIER:
                        after = groups.after_wait
                        stack.enter_context(
                            _through(native.call_then, after, owner, name, _COLLECTIVES)
                        )
                for name in ("send", "recv"):
                    before, owner = groups.before_transfer, torch.distributed.ProcessGroup
                    stack.enter_context(
                        _through(native.call_after, before, owner, name, _COLLECTIVES)
                    )
                native.mark_run_queue()

        def noticing(set_default_group: Callable[[Any], None]) -> Callable[[Any], None]:
            @functools.wraps(set_default_group)
            def wrapper(group: Any) -> None:
                set_default_group(group)
                with contained("its rank"):
                    if group is not None and listening and (info := ranks.from_process_group()):
                        broadcasts.joined_process_group.emit(info)
                        mark_collectives()

            return wrapper

        listening = [True]
        stack.callback(listening.clear)
        stack.enter_context(
            patched(torch.distributed.distributed_c10d, "_update_default_pg", noticing, "its rank")
        )
        if torch.distributed.is_initialized():
            with contained(_COLLECTIVES):
                mark_collectives()
        yield
