import asyncio

from staging import LONG_US, holding, stall

stall(lambda: holding.usleep(LONG_US), rounds=10)  # CULPRIT
asyncio.run(asyncio.sleep(0.4))
