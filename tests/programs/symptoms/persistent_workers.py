import torch

import gilmon

loader = torch.utils.data.DataLoader(range(4), num_workers=2, persistent_workers=True)
list(loader)
with gilmon.trace(profiler=None):
    list(loader)
