from other_patcher import acquisitions, other_sees_us
from staging import say

import gilmon

t = gilmon.trace().start()
say([other_sees_us(), acquisitions(t) > 0, other_sees_us()])
