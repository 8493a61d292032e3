import asyncio

from staging import LONG_US, holding, stall

import gilmon


def generator():
    yield holding.usleep(LONG_US)


async def coroutine():
    await asyncio.sleep(0)
    holding.usleep(LONG_US)


padding = "\n" * 700
made = {"holding": holding}
exec(compile(f"def größe():{padding} holding.usleep({LONG_US})", "<模块 😀>", "exec"), made)
with gilmon.trace(profiler=None):
    stall(lambda: (list(generator()), asyncio.run(coroutine()), made["größe"]()), 2)
