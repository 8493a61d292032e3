from staging import say

import gilmon

shown, t = gilmon.trace().start(), gilmon.trace()
try:
    t.start()
except gilmon.GilmonError as error:
    t.stop()
    say([str(error), t.report().to_dict()["format"]])
with gilmon.trace():
    pass
