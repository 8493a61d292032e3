import threading

from staging import beside, holding, stall

with beside(int, pause=0.001):
    holding.usleep(100_000)
threading.Thread(target=stall, args=(lambda: holding.usleep(30_000), 3, 0.05)).start()
