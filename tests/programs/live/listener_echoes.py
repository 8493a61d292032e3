import time

from staging import busy, say

import gilmon

times = []
gilmon.listen(lambda *event: times.append(event[2]))
busy(2)
middle = time.time_ns()
busy(2)
end = time.time_ns()
gilmon.listen(None)
say(sum(middle < when < end for when in times))
