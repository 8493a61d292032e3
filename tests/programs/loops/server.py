"""A FastAPI server with a torch model in its thread pool. It stops when /stop is asked for.

Arguments: "asyncio" or "uvloop", and the handler that is slow for the others, if any.
"""

import contextlib
import json
import socket
import sys
import threading
import time
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI, Response
from fastapi.concurrency import run_in_threadpool
from staging import busy

library, fault = sys.argv[1:]
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
history = torch.rand(600_000).tolist()


@contextlib.asynccontextmanager
async def lifespan(_):
    loaders = [threading.Thread(target=busy, args=(0.4,), name=f"loader-{n}") for n in range(2)]
    for loader in loaders:
        loader.start()
    for loader in loaders:
        loader.join()
    # The first request would import the thread pool's modules, and freeze the loop for that.
    await run_in_threadpool(predict)
    yield


app = FastAPI(lifespan=lifespan)


@app.get("/predict")
def predict():
    with torch.inference_mode():
        return {"score": model(torch.rand(8, 256)).sum().item()}


@app.get("/embed")
def embed():
    """The slowest request of all, but it keeps no other waiting."""
    time.sleep(0.3)
    return {}


@app.get("/export")
def export():
    values = history if fault == "export" else history[:100]
    return Response(json.dumps(values))  # CULPRIT: export


@app.get("/listing")
def listing():
    return history[: 100_000 if fault == "listing" else 100]


@app.get("/lookup")
async def lookup():
    if fault == "lookup":
        time.sleep(0.3)  # CULPRIT: lookup
    return {}


@app.get("/stop")
async def stop():
    server.should_exit = True


server = uvicorn.Server(uvicorn.Config(app, loop=library, log_level="warning"))
with socket.socket() as listener:
    listener.bind(("127.0.0.1", 0))
    Path("port.tmp").write_text(str(listener.getsockname()[1]))
    Path("port.tmp").rename("port")
    server.run([listener])
