import os

import gilmon

counts = []


def count_threads():
    counts.append(len(os.listdir("/proc/self/task")))


with gilmon.trace():
    for _ in range(3):
        os.register_at_fork(after_in_child=count_threads)
        if os.fork() == 0:
            os._exit(max(counts))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
