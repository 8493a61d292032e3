"""The DataLoader's pin-memory thread stalls training while it frees each large batch.

    python examples/pin_memory.py -o before.json
    python examples/pin_memory.py -o after.json --fixed
    gilmon diff before.json after.json

A worker sends a batch through shared memory. The pin-memory thread copies it and drops the
original, and the destructor unmaps it with the GIL held. The fix sends a quarter of the bytes.
"""

import argparse
import time

import torch
from torch.utils.data import DataLoader, Dataset

import gilmon

VOXELS = 24 << 20
STEPS_PER_VOLUME = 100


class Volumes(Dataset[torch.Tensor]):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((VOXELS,), index, dtype=self.dtype)


def pretend_to_have_an_accelerator() -> None:
    """Without one torch starts no pin-memory thread. Pinning becomes an ordinary copy."""
    vars(torch.accelerator).update(
        is_available=lambda: True,
        current_device_index=lambda: 0,
        set_device_index=lambda index: None,
    )
    torch.Tensor.pin_memory = torch.Tensor.clone  # type: ignore[method-assign, assignment]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("-o", "--output", default="trace.json")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        pretend_to_have_an_accelerator()
    torch.set_num_threads(1)
    model = torch.nn.Linear(256, 256, device=device)
    volumes = Volumes(torch.uint8 if arguments.fixed else torch.float32)
    loader = DataLoader(volumes, batch_size=None, num_workers=1, pin_memory=True)

    seen = []  # Kept, so that the training thread itself frees nothing large.
    with gilmon.trace(arguments.output) as t:
        for volume in loader:
            seen.append(volume)
            for patch in volume[: STEPS_PER_VOLUME * 2048].view(-1, 8, 256):
                model(patch.to(device).float()).sum().backward()
                time.sleep(0.002)  # Stands in for waiting on a busy device.
                t.step()
    print(t.report())


if __name__ == "__main__":
    main()
