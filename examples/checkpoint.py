"""A checkpoint that is written "in the background" still stops training.

    python examples/checkpoint.py -o before.json
    python examples/checkpoint.py -o after.json --fixed
    gilmon diff before.json after.json

The checkpoint includes the sampler's state, a long list, and pickling it keeps the GIL busy. The
fix keeps that state in a tensor, whose bytes torch.save writes with the GIL released.
"""

import argparse
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import nn

import gilmon

STEPS, SAMPLES = 300, 2_000_000


def save(state: dict[str, object]) -> None:
    with tempfile.NamedTemporaryFile() as file:
        torch.save(state, file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--experiments", action="store_true", help="try fixes; needs more steps")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("-o", "--output", default="trace.json")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    order = torch.randperm(SAMPLES)
    sampler_state = order if arguments.fixed else order.tolist()
    saving: Future[None] | None = None

    with (
        gilmon.trace(arguments.output, experiments=arguments.experiments) as t,
        ThreadPoolExecutor(1, "checkpoint") as writer,
    ):
        for step in range(arguments.steps):
            inputs = torch.randn(128, 512)
            optimizer.zero_grad()
            (model(inputs) - inputs).square().mean().backward()
            optimizer.step()
            if step % 100 == 20 and (saving is None or saving.done()):
                weights = {name: value.clone() for name, value in model.state_dict().items()}
                saving = writer.submit(save, {"model": weights, "sampler": sampler_state})
            t.step()
    print(t.report())


if __name__ == "__main__":
    main()
