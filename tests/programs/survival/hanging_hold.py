from staging import holding, stall

import gilmon


def stuck_here():
    holding.usleep(1_500_000)


with gilmon.trace(hang_after=0.3):
    stall(stuck_here)
