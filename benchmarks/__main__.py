"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import compileall
import concurrent.futures
import multiprocessing
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    attaching,
    costs,
    estimates,
    experiments,
    free_threaded,
    gpu,
    overhead,
    peers,
    reading,
    scale,
    serving,
)
from benchmarks.harness import ROOT, Rows

SUITES: dict[str, Callable[[Path], Rows]] = {
    "overhead": overhead.run,
    "peers": peers.run,
    "attaching": attaching.run,
    "serving": serving.run,
    "reading": reading.run,
    "scale": scale.run,
    "estimates": estimates.run,
    "costs": costs.run,
    "device": costs.run_on_a_device,
    "experiments": experiments.run,
    "free_threaded": free_threaded.run,
    "gpu": gpu.run,
}


def run_suite(name: str) -> None:
    with tempfile.TemporaryDirectory(prefix="gilmon-bench-") as folder:
        for cells in SUITES[name](Path(folder)):
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    chosen = parser.parse_args().suites or [name for name in SUITES if name != "gpu"]
    if unknown := set(chosen) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    print(f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} CPUs")
    # As pip would, or with PYTHONDONTWRITEBYTECODE every command compiles the checkout again.
    compileall.compile_dir(ROOT / "gilmon", quiet=1)
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        # A child's peak memory starts at its parent's, so no suite may raise the next one's.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(run_suite, name).result()


if __name__ == "__main__":
    main()
