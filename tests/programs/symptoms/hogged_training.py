import threading

import torch
from staging import holding

model = torch.nn.Linear(32, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
go, started = threading.Semaphore(0), threading.Semaphore(0)


def hog():
    while go.acquire():
        started.release()
        holding.usleep(50_000)  # CULPRIT


threading.Thread(target=hog, name="hog", daemon=True).start()


def train(step):
    if step % 10 == 7:
        go.release()
        started.acquire()
    model(torch.ones(4, 32)).sum().backward()
    optimizer.step()
