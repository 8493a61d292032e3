import sys

import memray
from staging import LONG_US, holding, say, stall

import gilmon

tracker, trace = memray.Tracker("memray.bin", native_traces=True), gilmon.trace()
first, second = (tracker, trace) if sys.argv[1] == "tracker, trace" else (trace, tracker)
with first, second:
    stall(lambda: (bytearray(3 << 20), holding.usleep(LONG_US)), 3)  # CULPRIT
say(
    sum(
        record.size >= 3 << 20
        for record in memray.FileReader("memray.bin").get_allocation_records()
    )
)
