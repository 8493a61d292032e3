"""Keeps what the analysis needs of torch's events."""

from dataclasses import replace

import msgspec
import numpy as np

from gilmon.intervals import split
from gilmon.model import Lane, Natural, Spans, TorchEvents
from gilmon.traces.columns import Numbering, args_decoder, integers, lanes_of, times_of
from gilmon.traces.events import Event, lane_id

# The capitalised categories are those of 2021.
_TABLE_OF_CATEGORY = {
    **dict.fromkeys(("cpu_op", "Operator"), "ops"),
    "user_annotation": "regions",
    "Trace": "windows",
    **dict.fromkeys(
        ("kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"), "kernels"
    ),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "Runtime"), "launches"),
}
DEVICE_CATEGORIES = {c for c, table in _TABLE_OF_CATEGORY.items() if table == "kernels"}
# Older traces do not tell regions from ops.
_REGION_NAMES = ("ProfilerStep#", "enumerate(DataLoader)", "Optimizer.", "gloo:", "nccl:")


class _LaunchArgs(msgspec.Struct, gc=False):
    correlation: Natural = 0


_decode_launch_args = args_decoder(_LaunchArgs)


class TorchReader:
    """Serves all the files of one recording, so that their lanes and names share numbers."""

    def __init__(self) -> None:
        self._lanes: Numbering[Lane] = Numbering()
        self._names: Numbering[str] = Numbering()
        self._tables: dict[str, list[Spans]] = {table: [] for table in _TABLE_OF_CATEGORY.values()}
        self._undated: list[tuple[str, Spans]] = []

    def add(self, category: str | None, events: list[Event]) -> None:
        table = _TABLE_OF_CATEGORY.get(category or "")
        if table is None:
            return
        on_device = table in ("kernels", "launches")
        value = [args.correlation for args in _decode_launch_args(events)] if on_device else 0
        lanes = self._lanes.of_rows(*lanes_of(events))
        names = self._names.of([event.name for event in events])
        self._undated.append((table, Spans.of(lanes, *times_of(events), names, value)))

    def end_file(self, base_ns: int) -> None:
        while self._undated:
            table, spans = self._undated.pop()
            self._tables[table].append(spans.shifted(base_ns))

    def result(self) -> TorchEvents:
        lanes = [(lane_id(pid), lane_id(tid)) for pid, tid in self._lanes.in_order()]
        # In alphabetical order, so that no tie is broken by the order of events in a file.
        names, renumbered = np.unique(np.array(self._names.in_order(), object), return_inverse=True)
        joined = {name: Spans.join(self._tables.pop(name)) for name in list(self._tables)}
        tables = {name: replace(t, label=renumbered[t.label]) for name, t in joined.items()}
        torch = TorchEvents(lanes, names.tolist(), **tables)
        if (are_regions := torch.named(torch.ops, *_REGION_NAMES)).any():
            torch.regions = Spans.join([torch.regions, torch.ops[are_regions]])
            torch.ops = torch.ops[~are_regions]
        return torch


def by_rank(
    torch: TorchEvents, rank_of_pid: dict[int | str, int | None]
) -> dict[int | None, TorchEvents]:
    ranks: Numbering[int | None] = Numbering()
    part_of_pid = {pid: ranks.number(rank) for pid, rank in rank_of_pid.items()}
    part_of_lane = integers([part_of_pid.get(pid, -1) for pid, _ in torch.lanes])
    result = {rank: replace(torch) for rank in ranks.in_order()}
    for name in set(_TABLE_OF_CATEGORY.values()):
        spans = getattr(torch, name)
        parts = split(spans, part_of_lane[spans.thread], len(result))
        for own, part in zip(result.values(), parts, strict=True):
            setattr(own, name, part)
    return result
