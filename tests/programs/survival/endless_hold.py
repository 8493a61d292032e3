from staging import holding, stall

import gilmon


def hold():
    holding.close(holding.creat(b"holding", 0o600))
    holding.pause()  # CULPRIT


with gilmon.trace():
    stall(hold)
