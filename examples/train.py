"""Trains a small convolutional network while a thread logs histograms of its weights.

    python examples/train.py            # trace it and print the report
    python examples/train.py --fixed    # the same with the logger mended

The logger looks harmless, but it turns every weight into a Python float with the GIL held.
"""

import argparse
import json
import os
import threading

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import gilmon

STEPS, BATCH = 120, 32


class Stripes(Dataset[tuple[torch.Tensor, int]]):
    """Noisy images whose class is the frequency of their stripes."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def __len__(self) -> int:
        return self.steps * BATCH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % 10
        stripes = torch.sin(torch.arange(32) * (label + 1) / 4)
        return stripes + torch.randn(3, 32, 32), label


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def log_weights(model: nn.Module, done: threading.Event, fixed: bool) -> None:
    with open(os.devnull, "w") as log:
        while not done.wait(0.2):
            weights = nn.utils.parameters_to_vector(model.parameters()).detach()
            # Mended, torch does the counting, and it releases the GIL while it does.
            values = (weights.histc(64) if fixed else weights).tolist()
            log.write(json.dumps({"weights": values}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--experiments", action="store_true", help="try fixes; needs more steps")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("-o", "--output", default="trace.json")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = DataLoader(Stripes(arguments.steps), batch_size=BATCH, shuffle=True, num_workers=1)
    done = threading.Event()
    logger = threading.Thread(
        target=log_weights, args=(model, done, arguments.fixed), name="logger"
    )

    with gilmon.trace(arguments.output, experiments=arguments.experiments) as t:
        batches = iter(loader)
        logger.start()
        try:
            for images, labels in batches:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
                t.step()
        finally:
            done.set()
            logger.join()
    print(t.report())


if __name__ == "__main__":
    main()
