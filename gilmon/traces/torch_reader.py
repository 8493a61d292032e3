"""Keeps what the analysis needs of torch's events."""

from dataclasses import replace

import msgspec

from gilmon.intervals import Numbering, distinct, edges, integers, split
from gilmon.model import Calls, DeviceCalls, Ints, Lane, Natural, Spans, TorchEvents, tables_of
from gilmon.traces.events import (
    Event,
    EventSource,
    Pid,
    lane_id,
    lanes_of,
    lenient_arguments,
    times_of,
)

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


class TorchReader:
    """Gathers torch's events from one file."""

    def __init__(self, source: EventSource) -> None:
        self._source = source
        self._lanes: Numbering[Lane] = Numbering()
        self._names: Numbering[str] = Numbering()
        self._tables: dict[str, list[Calls]] = {name: [] for name in tables_of(TorchEvents())}

    def add(self, category: str | None, events: list[Event]) -> None:
        table = _TABLE_OF_CATEGORY.get(category or "")
        if table is None:
            return
        lanes = self._lanes.of_rows(*lanes_of(events))
        calls = Calls(lanes, *times_of(events), self._names.of([event.name for event in events]))
        if table in ("kernels", "launches"):
            args = lenient_arguments(self._source, events, _LaunchArgs)
            calls = DeviceCalls(**vars(calls), correlation=integers([a.correlation for a in args]))
        self._tables[table].append(calls)

    def result(self, base_ns: int) -> TorchEvents:
        lanes = [(lane_id(pid), lane_id(tid)) for pid, tid in self._lanes.in_order()]
        tables = {
            name: type(empty).join(self._tables.pop(name)).shifted(base_ns)
            for name, empty in tables_of(TorchEvents()).items()
        }
        torch = TorchEvents(lanes, self._names.in_order(), **tables)
        if (are_regions := torch.named(torch.ops, *_REGION_NAMES)).any():
            torch.regions = Calls.join([torch.regions, torch.ops[are_regions]])
            torch.ops = torch.ops[~are_regions]
        return torch


def joined(parts: list[TorchEvents]) -> TorchEvents:
    # The names are numbered alphabetically, so that no tie is broken by the order of events in a
    # file.
    names = Numbering(*sorted({name for part in parts for name in part.names}))
    if len(parts) == 1 and parts[0].names == names.in_order():
        return parts[0]
    lanes: Numbering[Lane] = Numbering()
    tables: dict[str, list[Calls]] = {name: [] for name in tables_of(TorchEvents())}
    for part in parts:
        lane = lanes.of(part.lanes)
        name = names.of(part.names)
        for key, table in tables_of(part).items():
            tables[key].append(replace(table, thread=lane[table.thread], name=name[table.name]))
    whole = {key: type(empty).join(tables[key]) for key, empty in tables_of(TorchEvents()).items()}
    return TorchEvents(lanes.in_order(), names.in_order(), **whole)


def by_rank(
    torch: TorchEvents, rank_of_pid: dict[Pid, int | None]
) -> dict[int | None, TorchEvents]:
    ranks: Numbering[int | None] = Numbering()
    part_of_pid = {pid: ranks.number(rank) for pid, rank in rank_of_pid.items()}
    part_of_lane = integers([part_of_pid.get(pid, -1) for pid, _ in torch.lanes])
    result = {rank: replace(torch) for rank in ranks.in_order()}
    for name, table in tables_of(torch).items():
        parts = split(table, part_of_lane[table.thread], len(result))
        for own, part in zip(result.values(), parts, strict=True):
            setattr(own, name, part)
    return result


def torch_edges(torch: TorchEvents) -> dict[int, Ints]:
    """Returns, by thread id, when the thread's ops, regions and launches began and ended.

    For a thread that launches kernels, the kernels' times are included too.
    """
    spans = Spans.join([torch.ops, torch.regions, torch.launches])
    launching = distinct(torch.launches.thread)
    by_lane = enumerate(zip(torch.lanes, split(spans, spans.thread, len(torch.lanes)), strict=True))
    return {
        tid: edges(own, torch.kernels) if lane in launching else edges(own)
        for lane, ((_, tid), own) in by_lane
        if isinstance(tid, int) and len(own)
    }
