"""The trainer hardly waits for the GIL. It waits for a prefetch thread, and that thread does.

    python examples/prefetch.py -o before.json
    python examples/prefetch.py -o after.json --fixed
    gilmon diff before.json after.json

Each read gives up the GIL, and gets it back a switch interval later while another thread scores
predictions in pure Python. The fix scores them in a process.
"""

import argparse
import difflib
import multiprocessing
import queue
import random
import threading
import time
from collections.abc import Callable

import numpy as np

import gilmon

STEPS, BATCH = 20, 24


def prefetch(batches: "queue.Queue[np.ndarray]", steps: int) -> None:
    for _ in range(steps):
        samples = []
        for _ in range(BATCH):
            time.sleep(0.0005)  # Stands in for a read from remote storage.
            samples.append([random.random() for _ in range(64)])
        batches.put(np.array(samples))


def score(is_done: Callable[[], bool]) -> None:
    while not is_done():
        predicted, wanted = (random.choices("ACGT", k=150) for _ in range(2))
        difflib.SequenceMatcher(None, predicted, wanted).ratio()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--experiments", action="store_true", help="try fixes; needs more steps")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("-o", "--output", default="trace.json")
    arguments = parser.parse_args()

    batches: queue.Queue[np.ndarray] = queue.Queue(2)
    done = multiprocessing.Event()
    runner = multiprocessing.Process if arguments.fixed else threading.Thread
    scorer = runner(target=score, args=(done.is_set,), name="scorer")

    with gilmon.trace(arguments.output, experiments=arguments.experiments, profiler=None) as t:
        scorer.start()
        threading.Thread(target=prefetch, args=(batches, arguments.steps), name="prefetch").start()
        for _ in range(arguments.steps):
            batches.get()
            time.sleep(0.005)  # Stands in for the device.
            t.step()
        done.set()
        scorer.join()
    print(t.report())


if __name__ == "__main__":
    main()
