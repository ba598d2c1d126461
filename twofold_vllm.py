"""twofold's entry point in vLLM, which calls `register` in each of its processes.

It stands outside the package, since importing that loads the CuTe DSL, and a server that has not
switched the plug-in on must not pay for it.
"""

import importlib
import os


def register() -> None:
    switch = os.environ.get("TWOFOLD_VLLM", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"TWOFOLD_VLLM must be 0 or 1; got {switch!r}")
    if switch == "1":
        importlib.import_module("twofold.integrations.vllm").switch_on()
