"""Works out which rank of which job this process is, as far as can be told yet."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# These are the variables for (rank, size) that torchrun, Open MPI, MPICH and Slurm's srun set.
# Slurm's come last, since all ranks that mpirun starts on a node inherit one SLURM_PROCID.
ENVIRONMENTS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int | None
    backend: str = ""
    store: Any = None


def from_process_group() -> RankInfo | None:
    dist: Any = sys.modules.get("torch.distributed")
    # Another thread may be half way through importing it.
    if not hasattr(dist, "is_initialized") or not dist.is_initialized():
        return None
    store = dist.distributed_c10d._get_default_store()
    return RankInfo(dist.get_rank(), dist.get_world_size(), _backend(dist), store)


def _backend(dist: Any) -> str:
    """Returns the backend's name, which is "gloo" only if every collective keeps the CPU waiting. A
    GPU's collectives return at once, and the time in them says nothing of who came last."""
    from gilmon.record.torch import devices

    given = str(dist.get_backend())
    configs = getattr(dist.distributed_c10d._world, "pg_backend_config", {}).values()
    names = {pair.rpartition(":")[2] for config in (given, *configs) for pair in config.split(",")}
    if not devices.is_in_use() and len(names) > 1:
        names.discard("undefined")  # Then torch's choice for each device is among the others.
    on_cpu = {"gloo"} if devices.is_in_use() else {"gloo", "mpi", "ucc"}
    return "gloo" if names <= on_cpu else ",".join(sorted(names - {"gloo"}))


def from_environment(variables: Mapping[str, str]) -> RankInfo | None:
    for rank_name, size_name in ENVIRONMENTS:
        rank, size = variables.get(rank_name, ""), variables.get(size_name, "")
        if rank.isdecimal() and size.isdecimal() and int(size) > 1:
            return RankInfo(int(rank), int(size))
    return None


def of_job() -> RankInfo | None:
    """Returns this process's rank, or None unless it belongs to a job of several ranks."""
    info = from_process_group() or from_launcher()
    return info if info and info.world_size != 1 else None


def from_launcher() -> RankInfo | None:
    if info := from_environment(os.environ):
        return info
    # torch.multiprocessing.spawn passes the rank as an argument.
    if processes := sys.modules.get("multiprocessing.process"):
        process = processes.current_process()
        if (
            getattr(getattr(process, "_target", None), "__module__", "")
            == "torch.multiprocessing.spawn"
        ):
            return RankInfo(process._args[1], None)
    return None
