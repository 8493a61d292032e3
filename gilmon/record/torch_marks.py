"""Marks optimizer steps, batches and collectives, so that a job is explained without
torch.profiler."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from gilmon.activities import Activity
from gilmon.formats import layout
from gilmon.record import ranks, signals
from gilmon.record.core import native
from gilmon.record.engine import engine
from gilmon.record.patches import patched


def _after_optimizer_step(optimizer: object, *_: object) -> None:
    if _is_compiling():
        return  # A call into the native core would break the program's graph.
    engine.mark_step(layout.Mark.OPTIMIZER_STEP, id(optimizer) >> 4 & 0xFFFFFFFF)
    signals.optimizer_stepped.emit()


_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def _timed(owner: Any, name: str, kind: int) -> contextlib.AbstractContextManager[None]:
    return patched(
        owner, name, lambda function: native.timed(function, kind, isinstance(owner, type))
    )


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with ExitStack() as stack:
        optimizers = importlib.import_module("torch.optim.optimizer")
        stack.callback(optimizers.register_optimizer_step_post_hook(_after_optimizer_step).remove)
        loaders = torch.utils.data.dataloader
        stack.enter_context(_timed(loaders._BaseDataLoaderIter, "__next__", Activity.DATA))
        if torch.distributed.is_available():
            stack.enter_context(_collectives_marked())
        yield


def _waiting_calls() -> list[tuple[Any, str, int]]:
    """Where a rank waits for the others. Not all_reduce and its kin, which torch.compile knows by
    identity; they wait through Work.wait."""
    dist: Any = torch.distributed
    return [
        (torch.autograd, "_engine_run_backward", Activity.BACKWARD),
        (dist.Work, "wait", Activity.COLLECTIVE),
        (dist, "_broadcast_coalesced", Activity.COLLECTIVE),  # DDP's buffers, before each forward.
        (dist.Reducer, "_rebuild_buckets", Activity.COLLECTIVE),
        (dist.ProcessGroup, "barrier", Activity.BARRIER),
    ]


@contextlib.contextmanager
def _collectives_marked() -> Iterator[None]:
    """From the moment that there is a process group."""
    with ExitStack() as stack:

        def mark_collectives() -> None:
            if not engine.is_distributed:
                engine.is_distributed = True
                stack.callback(setattr, engine, "is_distributed", False)
                for owner, name, kind in _waiting_calls():
                    stack.enter_context(_timed(owner, name, kind))
                native.mark_run_queue()

        def noticing(set_default_group: Callable[[Any], None]) -> Callable[[Any], None]:
            @functools.wraps(set_default_group)
            def wrapper(group: Any) -> None:
                set_default_group(group)
                if group is not None and listening and (info := ranks.from_process_group()):
                    mark_collectives()
                    signals.joined_process_group.emit(info)

            return wrapper

        listening = [True]
        stack.callback(listening.clear)
        stack.enter_context(
            patched(torch.distributed.distributed_c10d, "_update_default_pg", noticing)
        )
        if torch.distributed.is_initialized():
            mark_collectives()
        yield
