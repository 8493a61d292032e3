import os

import torch
from staging import beside

import gilmon

x = torch.ones(64)

with gilmon.trace(), beside(os.getcwd):
    for _ in range(3000):
        x.sin()
