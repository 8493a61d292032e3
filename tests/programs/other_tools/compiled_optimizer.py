import torch
from staging import say

import gilmon


def graphs():
    torch._dynamo.reset()
    made, weight = [], torch.ones(4, requires_grad=True)
    weight.grad = torch.ones(4)
    optimizer = torch.optim.Adam([weight])

    def take_step():
        optimizer.step()

    step = torch.compile(take_step, backend=lambda graph, _: made.append(1) or graph)
    step(), step()
    return len(made)


untraced = graphs()
with gilmon.trace(profiler=None):
    say([untraced, graphs()])
