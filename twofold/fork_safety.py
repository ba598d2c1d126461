"""Imports tvm-ffi in a way that leaves the process safe to fork.

On import, tvm-ffi calls `torch.cuda.is_available()`. By default that starts the CUDA driver, after
which a forked child, such as a DataLoader's worker or vLLM's engine, cannot use CUDA. For that one
import, torch is told to ask NVML.
"""

import os

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"

_users_setting = os.environ.get(_ASK_NVML)
os.environ[_ASK_NVML] = "1"
try:
    import tvm_ffi  # noqa: F401
finally:
    if _users_setting is None:
        del os.environ[_ASK_NVML]
    else:
        os.environ[_ASK_NVML] = _users_setting
