import asyncio
import threading
import time
from pathlib import Path


async def main():
    await asyncio.sleep(0.2)
    threading.Timer(1.5, Path("stuck").touch).start()
    time.sleep(100)  # CULPRIT


asyncio.run(main())
