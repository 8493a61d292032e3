import ctypes
import sys

from staging import stall

import gilmon

library, name, microseconds, *options = sys.argv[1:]
native = ctypes.PyDLL(library)
if options == ["without process_vm_readv"]:
    assert native.forbid_process_vm_readv() == 0
function, microseconds = native[name], int(microseconds)
with gilmon.trace(profiler=None):
    stall(lambda: function(microseconds), 5)  # CULPRIT
