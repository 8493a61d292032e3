"""With no GIL, a logger still stalls the trainer: each collection waits for its `json.dumps`.

    python3.14t examples/free_threaded.py -o before.json
    python3.14t examples/free_threaded.py -o after.json --fixed
    gilmon diff before.json after.json

The fix writes the same numbers in many short calls, between which the logger can be stopped.
"""

import argparse
import gc
import json
import random
import threading

import numpy as np

import gilmon

STEPS, COLLECT_EVERY = 200, 10


def log(history: list[list[float]], done: threading.Event, fixed: bool) -> None:
    while not done.wait(0.05):
        if fixed:
            "\n".join(json.dumps(row) for row in history)
        else:
            json.dumps(history)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("-o", "--output", default="trace.json")
    arguments = parser.parse_args()

    history = [[random.random() for _ in range(1000)] for _ in range(300)]
    weights, done = np.ones(500_000), threading.Event()
    logger = threading.Thread(target=log, args=(history, done, arguments.fixed), name="logger")
    gc.freeze()
    with gilmon.trace(arguments.output, profiler=None) as t:
        logger.start()
        for step in range(STEPS):
            weights -= 0.01 * np.sin(weights)  # Stands in for the model.
            if step % COLLECT_EVERY == 0:
                gc.collect()  # As large jobs do, so that all ranks collect in the same step.
            t.step()
        done.set()
        logger.join()
    print(t.report())


if __name__ == "__main__":
    main()
