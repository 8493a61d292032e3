import sys

from staging import say, stall

import gilmon

with gilmon.trace("trace.pftrace"):
    stall(int)
say([name for name in ("numpy", "msgspec", "google.protobuf") if name in sys.modules])
