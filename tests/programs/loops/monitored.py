import asyncio
import time

import gilmon


async def main():
    await asyncio.sleep(0.01)
    with gilmon.monitor(threshold=None) as monitor:
        await asyncio.sleep(0.01)
        time.sleep(0.3)  # CULPRIT
        await asyncio.sleep(0.01)
        monitor.dump("dump.json")


asyncio.run(main())
