from staging import holding, say, stall

import gilmon

with gilmon.trace():
    try:
        gilmon.trace("second.json").start()
    except gilmon.GilmonError as error:
        say(str(error))
    stall(lambda: holding.usleep(30_000))
