import asyncio

from staging import holding, stall

import gilmon


def generator():
    yield holding.usleep(30_000)


async def coroutine():
    await asyncio.sleep(0)
    holding.usleep(20_000)


padding = "\n" * 700
made = {"holding": holding}
exec(compile(f"def größe():{padding} holding.usleep(10_000)", "<模块 😀>", "exec"), made)
with gilmon.trace(profiler=None):
    stall(lambda: (list(generator()), asyncio.run(coroutine()), made["größe"]()), 5)
