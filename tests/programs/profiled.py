"""Programs under gilmon's own torch.profiler: `profiled.py NAME [ARGUMENT...]`.

`sin` stands for the work that should be in the trace, and `cos` for what ends each step.
"""

import contextlib
import os
import resource
import signal
import sys
import threading
import time

import torch
from staging import LONG_US, holding, say, stall
from torch.utils.checkpoint import checkpoint

import gilmon

x = torch.ones(8)


def make_optimizer():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def tiny_ops(count):
    for _ in range(count):
        x.add_(x)


def endless(loop):
    def scripted(value: torch.Tensor):
        for _ in range(1_000_000):
            value.add_(value)

    def train():
        with gilmon.trace() as t:
            if loop == "in one native call":
                torch.jit.script(scripted)(x)
            for _ in range(0 if loop == "in one native call" else 1000):
                tiny_ops(1000)
                if loop == "stepping":
                    t.step()
            stall(lambda: holding.usleep(LONG_US), 3)  # CULPRIT

    before, thread = peak_mib(), threading.Thread(target=train)
    (thread.start(), thread.join()) if "thread" in loop else train()
    say(peak_mib() - before)


def after_set_up():
    """For `gilmon run`: more ops and memory than any budget, and then two optimizers."""
    kept = [bytearray(1 << 20) for _ in range(300)]
    tiny_ops(250_000)
    first, second = make_optimizer(), make_optimizer()
    for _ in range(40):
        for optimizer in (first, second):
            for _ in range(2500):
                x.sin_()
            optimizer.step()
    kept.clear()


def checkpointed():
    layers = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(16, 2, 16) for _ in range(24)))
    optimizer = torch.optim.AdamW(layers.parameters())

    def step():
        value = torch.randn(4, 2, 16)
        with torch.autograd.graph.save_on_cpu():
            for layer in layers:
                value = checkpoint(layer, value, use_reentrant=False)
        value.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.profiler.profile() as theirs:
        step(), step()
    theirs.export_chrome_trace("theirs.json")
    with gilmon.trace():
        step(), step()


def inside_an_op(where, what):
    """Stops the trace, or starts a profiler, where torch has an op open."""
    theirs, weight = torch.profiler.profile(), torch.ones(2, requires_grad=True)
    t = gilmon.trace().start()

    def act(value=None):
        t.stop() if what == "stop" else (theirs.start(), x.tan(), theirs.stop())
        return value

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return act(value.clone()) if where == "forward" else value.clone()

        @staticmethod
        def backward(context, gradient):
            return act(gradient) if where == "backward" else gradient

    x.sin()
    packing = torch.autograd.graph.saved_tensors_hooks(act, lambda value: value)
    with packing if where == "pack hook" else contextlib.nullcontext():
        loss = Function.apply(weight).exp().sum()
    loss.backward()
    if where == "another thread":
        with torch.profiler.record_function("open meanwhile"):
            thread = threading.Thread(target=act)
            thread.start()
            thread.join()
    t.stop()
    with gilmon.trace("again.json"):
        x.cos()
    say([event.name for event in theirs.events()] if what == "profile" else [])


def ops_on_other_threads_while_it_stops():
    """Each thread is heard from its first step in a trace."""
    done, heard, traces = threading.Event(), threading.Semaphore(0), []

    def work():
        stepped = None
        while not done.is_set():
            current = traces[-1]
            torch.ones(4, requires_grad=True).exp().sum().backward()
            if stepped is not current:
                current.step()
                stepped = current
                torch.ones(4).exp()
                heard.release()

    threads = [threading.Thread(target=work) for _ in range(3)]
    for number in range(4):
        with gilmon.trace() as t:
            traces.append(t)
            for thread in threads if number == 0 else ():
                thread.start()
            for _ in threads:
                heard.acquire()
            time.sleep(0.05)
    done.set()


def forks_beside_new_threads():
    """A thread's first op takes a lock of torch's, and no child may find that locked."""
    done, statuses = threading.Event(), []

    def churn():
        while not done.is_set():
            thread = threading.Thread(target=x.neg)
            thread.start()
            thread.join()

    churners = [threading.Thread(target=churn) for _ in range(3)]
    x.neg()
    with gilmon.trace(children=False):
        for thread in churners:
            thread.start()
        for _ in range(150):
            if os.fork() == 0:
                signal.alarm(20)
                x.neg()
                os._exit(0)
            statuses.append(os.wait()[1])
        done.set()
        x.sin()
    say(sum(map(bool, statuses)))


def interrupted_in_the_export():
    def preempt(*_):
        raise RuntimeError("preempted")

    signal.signal(signal.SIGALRM, preempt)
    try:
        with gilmon.trace():
            tiny_ops(90_000)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        time.sleep(9)
    except RuntimeError as error:
        say(str(error))


def full_disk():
    """The limit has room for the GIL's trace and none for torch's export."""
    with gilmon.trace():
        stall(lambda: holding.usleep(30_000))
        with torch.profiler.record_function("long name " * 200_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    say("trained")


def settings():
    """For `gilmon run`: what a program can see of its surroundings after importing torch."""
    environment = {name: value for name, value in os.environ.items() if name != "_"}
    modules = sorted(name for name in sys.modules if name.startswith("torch"))
    flags = torch.autograd._profiler_enabled(), torch.autograd.profiler._is_profiler_enabled
    x.sin()
    say([environment, modules, flags, torch.random.get_rng_state().numel()])


def stepped_by_group(how):
    """As DeepSpeed's ZeRO does it, or with parameters that are replaced at each step."""
    weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    optimizer = torch.optim.SGD([{"params": [weight]} for weight in weights], lr=0)
    groups = list(optimizer.param_groups)
    with gilmon.trace(profiler=None):
        for _ in range(6):
            sum(weights).sum().backward()
            for group in groups if how == "one group at a time" else ():
                optimizer.param_groups = [group]
                optimizer.step()
            for weight in weights if how == "one partition at a time" else ():
                groups[0]["params"] = [weight]
                optimizer.step()
            if how == "new parameters":
                weights.append(torch.ones(2, requires_grad=True))
                groups[0]["params"] = weights[-1:]
                optimizer.step()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
