import torch

import gilmon

x = torch.ones(64)

x.cos()
with gilmon.trace("inner.json"):
    x.sin()
