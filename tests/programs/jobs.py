"""Jobs on gloo in which one rank stalls once: `jobs.py NAME [ARGUMENT...]`. None imports gilmon."""

import ctypes
import os
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist

BAD_STEP = 20
# This is far above what a busy machine adds to a step.
STALL_SECONDS = 1.0


def _hold():
    ctypes.PyDLL(None).usleep(int(STALL_SECONDS * 1e6))  # HOLDS


def _spin():
    until = time.monotonic() + STALL_SECONDS
    while time.monotonic() < until: pass  # SPINS  # noqa: E701  # fmt: skip


def _sleep():
    time.sleep(STALL_SECONDS)  # SLEEPS


def _get_stuck():
    ctypes.PyDLL(None).sleep(600)  # STUCK


def _pause(step, is_the_late_rank, how="gil"):
    if step == BAD_STEP and is_the_late_rank:
        if how == "gil":
            threading.Thread(target=_hold, name="saver").start()
        else:
            {"spin": _spin, "sleep": _sleep, "stuck": _get_stuck}[how]()
    time.sleep(0.01)


def _train(model, how="gil", steps=45):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(steps):
        _pause(step, dist.get_rank() == 1, how)
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


def ddp(how="gil"):
    dist.init_process_group("gloo")
    _train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8)), how)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.Tanh())
    for part in (*model[:2], model):
        fully_shard(part)
    _train(model)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    rank, layer = dist.get_rank(), torch.nn.Linear(8, 8)
    stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    for step in range(45):
        _pause(step, rank == 1)
        schedule.step(target=torch.ones(4, 8)) if rank else schedule.step(torch.ones(4, 8))
        optimizer.step()
    dist.destroy_process_group()


def groups(shape):
    """Four ranks reduce in pairs, and with `grid` then across the pairs. Rank 3 stalls."""
    dist.init_process_group("gloo")
    own = [dist.new_subgroups(2)[0]]
    if shape == "grid":
        own.append(dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0)
    dist.barrier()
    for step in range(45):
        _pause(step, dist.get_rank() == 3)
        for group in own:
            dist.all_reduce(torch.ones(8), group=group)
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


def own_ranks(rank=None):
    """It starts its ranks itself, and another process that shows how it was started."""
    if rank is not None:
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=int(rank), world_size=2)
        return _train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8)))
    ranks = [subprocess.Popen([sys.executable, __file__, "own_ranks", n]) for n in "01"]
    subprocess.run([sys.executable, "other.py", "x"], check=True)
    sys.exit(max(rank.wait() for rank in ranks))


def by_hand(rank, how):
    """Nothing ends the other rank if this one dies. With `alone`, the store's host does so."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank == "0" else None
    ports = dist.FileStore("ports", 2)
    if store:
        ports.set("port", str(store.port))
    store = store or dist.TCPStore("127.0.0.1", int(ports.get("port")))
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=2)
    if how != "alone":
        _train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8)), how)
        return
    dist.barrier()
    if rank == "0":
        os._exit(0)
    for step in range(45):
        _pause(step, True)


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            _pause(self.global_step, self.global_rank == 1)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=45, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(400, 8), batch_size=4))


def accelerate():
    import accelerate

    _train(accelerate.Accelerator(cpu=True).prepare(torch.nn.Linear(8, 8)))


def compiled():
    layer = torch.nn.Linear(8, 8)
    step = torch.compile(torch.optim.SGD(layer.parameters(), lr=0.1).step, backend="eager")
    for _ in range(12):
        layer(torch.ones(4, 8)).sum().backward()
        step()
    print(torch._dynamo.utils.counters["stats"]["unique_graphs"])


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    globals()[sys.argv[1]](*sys.argv[2:])
