"""Which rank of which job this process is, as far as can be told yet."""

import os
import sys
from dataclasses import dataclass
from typing import Any

# (rank, size) as torchrun, Slurm's srun, Open MPI and MPICH set them.
_ENVIRONMENTS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int | None
    backend: str = ""
    store: Any = None


def from_process_group() -> RankInfo | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    backend = str(dist.get_backend())
    if "nccl" not in backend and (
        "gloo" in backend or not sys.modules["torch"].cuda.is_initialized()
    ):
        backend = "gloo"  # Also what "undefined" means without a GPU.
    store = dist.distributed_c10d._get_default_store()
    return RankInfo(dist.get_rank(), dist.get_world_size(), backend, store)


def from_launcher() -> RankInfo | None:
    for rank_name, size_name in _ENVIRONMENTS:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if rank.isdecimal() and size.isdecimal() and int(size) > 1:
            return RankInfo(int(rank), int(size))
    # torch.multiprocessing.spawn passes the rank as an argument.
    if processes := sys.modules.get("multiprocessing.process"):
        process = processes.current_process()
        if (
            getattr(getattr(process, "_target", None), "__module__", "")
            == "torch.multiprocessing.spawn"
        ):
            return RankInfo(process._args[1], None)
    return None
