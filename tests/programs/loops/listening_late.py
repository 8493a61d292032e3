import asyncio
import time


async def main():
    await asyncio.sleep(0.05)
    time.sleep(0.4)  # CULPRIT
    async with await asyncio.start_server(print, "127.0.0.1"):
        await asyncio.sleep(0.3)


asyncio.run(main())
