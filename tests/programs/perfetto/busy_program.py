import gc

import torch
from staging import beside, holding

import gilmon

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(80, 64), batch_size=4, num_workers=1)
with gilmon.trace(calls=True) as t, beside(lambda: holding.usleep(8000), 'it\'s "odd"', 0.004):
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
        gc.collect(0)
        t.step()
