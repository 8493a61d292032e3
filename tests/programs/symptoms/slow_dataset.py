import os
import time

import torch


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            pass
        return index


def pin_to_one_core(worker):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
