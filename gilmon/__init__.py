"""gilmon, the GIL-contention profiler for PyTorch training.

The names in `__all__` are the whole public API. Every submodule is internal.
"""

from gilmon.errors import GilmonError
from gilmon.record.listening import listen
from gilmon.record.monitoring import monitor
from gilmon.record.tracing import trace
from gilmon.report import load
from gilmon.version import VERSION as __version__  # noqa: F401, N811

__all__ = ["GilmonError", "listen", "load", "monitor", "trace"]
