"""Real loops with a culprit beside them: `traced.py NAME MODE on|off`. Each prints its mean step in
milliseconds, and what CUPTI was asked."""

import io
import queue
import sys
import threading
import time

import programs
import stand_in
import torch
from staging import holding, say

import gilmon

STEPS = 30
IS_ON = sys.argv[-1] == "on"


def helper(work, name="logger"):
    """Returns a call that has another thread begin `work`, and gives that the GIL."""
    due = queue.Queue()

    def serve():
        while True:
            arguments = due.get()
            work(*arguments)

    def ask(*arguments):
        due.put(arguments)
        time.sleep(0.0005)

    threading.Thread(target=serve, name=name, daemon=True).start()
    return ask


def hold(milliseconds):
    if IS_ON:
        holding.usleep(1000 * milliseconds)  # CULPRIT


def timed(step, profiler="auto"):
    with gilmon.trace(profiler=profiler) as trace:
        began = time.perf_counter()
        for number in range(STEPS):
            step(number)
            trace.step()
        torch.cuda.synchronize()
        say([1e3 * (time.perf_counter() - began) / STEPS, stand_in.calls("cupti")])


def _logged(mode, kernel_us, is_before_the_wait):
    train, log = getattr(programs, f"{mode}_step")(kernel_us), helper(hold)

    def step(_):
        loss = train()
        if is_before_the_wait:
            log(20)
        loss.item()  # WAITS
        if not is_before_the_wait:
            log(20)

    return step


def bound(mode):
    timed(_logged(mode, 4000, True))


def profiled(mode):
    schedule = torch.profiler.schedule(wait=2, warmup=1, active=5, repeat=1)
    timed(_logged(mode, 4000, True), torch.profiler.profile(schedule=schedule))


def before_tritons_kernels(_):
    """Without gradients, a compiled function keeps the GIL through all of its launches."""
    function, value = torch.compile(lambda x: x.sin().cos()), torch.ones(64, device="cuda")
    log = helper(hold)
    function(value)[0].item()
    first = value[0]

    def step(_):
        stand_in.set_kernel_time(1)
        value.neg()
        stand_in.set_kernel_time(20_000)
        log(20)
        function(value)
        first.item()

    timed(step)


def dry(mode):
    timed(_logged(mode, 1000, False))


def saving(mode):
    train, weights = getattr(programs, f"{mode}_step")(2000), torch.ones(4, device="cuda")

    def save():
        torch.save(weights if IS_ON else weights.cpu(), io.BytesIO())  # CULPRIT

    ask = helper(save, "saver")

    def step(_):
        loss = train()
        ask()
        time.sleep(0.025)
        loss.item()

    timed(step)


def long_backward(_):
    """Autograd's thread launches more kernels than the queue has room for."""
    value = torch.ones(4, device="cuda", requires_grad=True)

    def step(_):
        stand_in.set_kernel_time(0)
        result = value
        for _ in range(700):
            result = result.sin()
        stand_in.set_kernel_time(100)
        result.sum().backward()  # WAITS

    step(0)
    timed(step)


def late_rank(mode):
    train, log = getattr(programs, f"{mode}_step")(500), helper(hold)

    def step(number):
        if torch.distributed.get_rank() == 1 and number % 3 == 2:
            log(60)
        train().item()

    timed(step)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
    # Autograd's thread may still want the GIL, and torch aborts if it asks during the exit.
    time.sleep(0.2)
