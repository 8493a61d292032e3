import sys

from hogged_training import train

import gilmon

with gilmon.trace(profiler=None if sys.argv[1] == "None" else sys.argv[1]) as t:
    for step in range(30):
        train(step)
        if sys.argv[2] == "step()":
            t.step()
