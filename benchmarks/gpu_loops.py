"""Training loops for a real GPU, and the threads that run beside them."""

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import repeated

Step = Callable[[], torch.Tensor]


def _convolutions(channels: int) -> nn.Module:
    blocks = (
        nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(8, channels))
        for _ in range(24)
    )
    return nn.Sequential(nn.Conv2d(3, channels, 4, 4), *blocks)


def _transformer(width: int, is_compiled: bool = False) -> nn.Module:
    layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(12)]
    if is_compiled:
        for layer in layers:
            layer.compile()
    return nn.Sequential(*layers)


def _training(model: nn.Module, batches: Callable[[], torch.Tensor]) -> Step:
    model.to("cuda", torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(batches()).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _fixed(*shape: int) -> Callable[[], torch.Tensor]:
    batch = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return lambda: batch


def _as_graph(step: Step) -> Step:
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()

    def replay() -> torch.Tensor:
        graph.replay()
        # The step owns the weights, which the graph must not outlive.
        return step and loss  # type: ignore[truthy-function]

    return replay


class _Images(torch.utils.data.IterableDataset[Any]):
    """Each batch comes with as many labels as `labels` says, for the pin-memory thread to walk."""

    def __init__(self) -> None:
        self.labels = torch.zeros((), dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[Any]:
        images = torch.randn(64, 3, 224, 224, dtype=torch.bfloat16)
        while True:
            yield images.clone(), [{"box": [n, n, n, n]} for n in range(int(self.labels))]


IMAGES = _Images()


def _pinned() -> Callable[[], torch.Tensor]:
    options: Any = {"batch_size": None, "num_workers": 4, "prefetch_factor": 1, "pin_memory": True}
    batches = iter(torch.utils.data.DataLoader(IMAGES, **options))
    return lambda: next(batches)[0].cuda(non_blocking=True)


LOOPS: dict[str, Callable[[], Step]] = {
    "small": lambda: _training(_transformer(128), _fixed(4, 64, 128)),
    "large": lambda: _training(_transformer(1024), _fixed(32, 512, 1024)),
    "convolutions": lambda: _training(_convolutions(128), _fixed(64, 3, 224, 224)),
    "compiled": lambda: _training(_transformer(1024, True), _fixed(32, 512, 1024)),
    "graph": lambda: _as_graph(LOOPS["large"]()),
    "pinned": lambda: _training(_convolutions(64), _pinned()),
}


def _count(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@contextlib.contextmanager
def _labelled() -> Iterator[None]:
    IMAGES.labels.fill_(2000)
    try:
        yield
    finally:
        IMAGES.labels.zero_()


def _dumping(count: int, pause: float) -> contextlib.AbstractContextManager[None]:
    values = [number / 7 for number in range(count)]
    return repeated(lambda: json.dumps(values), pause)


BESIDE: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "brief holds": lambda: _dumping(20_000, 0.023),
    "long holds": lambda: _dumping(300_000, 0.25),
    "Python": lambda: repeated(lambda: _count(0.002), 0.002),
    "hashing": lambda: repeated(functools.partial(hashlib.sha256, bytes(20 << 20)), 0.01),
    "labels": _labelled,
}
