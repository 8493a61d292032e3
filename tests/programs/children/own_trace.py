import multiprocessing
import sys

from staging import holding, say, stall

import gilmon


def child():
    with gilmon.trace():
        stall(lambda: holding.usleep(30_000))


if __name__ == "__main__":
    with gilmon.trace():
        process = multiprocessing.get_context(sys.argv[1]).Process(target=child)
        process.start()
        process.join()
    say(process.pid)
