// Exact Python and C calls, for `calls=True`. Everything here needs the GIL.
#pragma once

#include <Python.h>

#include "output/record_queue.h"

namespace gilmon {

void start_calls(RecordQueue& records);
void stop_calls();

// Before Python 3.12: puts our profile function in front of each thread's own, which is still
// called and still what sys.getprofile() returns.
void chain_profile_functions();
void unchain_profile_functions();

// From Python 3.12: callbacks for sys.monitoring, ending in a null entry.
extern PyMethodDef g_monitoring_callbacks[];

}  // namespace gilmon
