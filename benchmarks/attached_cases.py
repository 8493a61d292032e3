"""Programs to attach to: `attached_cases.py CASE [armed] [crowded]`. Each says that it is ready,
and then works once for each line of its input."""

import json
import sys
import threading
import time

from benchmarks import peer_cases, workloads


def calls() -> list[float]:
    """Seconds for a loop of calls, alone and beside a thread that keeps waiting, and of writes."""
    stop = threading.Event()

    def tick() -> None:
        while not stop.wait(0.002):
            pass

    alone = workloads.call_loop()
    ticker = threading.Thread(target=tick)
    ticker.start()
    contended = workloads.call_loop()
    stop.set()
    ticker.join()
    return [alone, contended, workloads.writes()]


def main(case: str, *options: str) -> None:
    for _ in range(200 if "crowded" in options else 1):
        workloads.add_idle_thread()
    if "armed" in options:
        import gilmon

        gilmon.arm()
    work = calls if case == "calls" else getattr(peer_cases, case)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps(work()), flush=True)
    time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
