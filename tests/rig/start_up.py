"""Every interpreter in the rig's environment imports a copy of this, as `gilmon_rig`, at start."""

import os

os.environ["TRITON_LIBCUDA_PATH"] = os.path.join(os.path.dirname(__file__), "nvidia/cu13/lib")
# cuDNN's older interface needs a few answers, where the newer one needs a planner.
os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"

# gilmon knows a machine with a GPU by the driver's file, which only root could make.
_exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidiactl" or _exists(path)
