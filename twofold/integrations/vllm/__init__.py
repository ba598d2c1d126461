"""The vLLM plug-in: its FP8 linear layers and experts on twofold's kernels.

vLLM still creates, loads and shards the weights. `calls` needs no vLLM, and is all that runs
during a request.
"""

import importlib
import importlib.metadata
import logging

SWITCH = "TWOFOLD_VLLM"
KNOWN_VLLM = "0.35"  # The other modules subclass its private classes.
TAKEN = "Taken by twofold"  # in the log, where `twofold check-vllm` looks for it

log = logging.getLogger("vllm.twofold")  # under vLLM's logger, for its handlers and level


def switch_on() -> None:
    version = importlib.metadata.version("vllm")
    if version.split(".")[:2] == KNOWN_VLLM.split("."):
        importlib.import_module(f"{__name__}.configs").register()
    else:
        log.warning(
            "%s=1 is ignored, so vLLM runs its own kernels: twofold knows vLLM %s, and this is %s.",
            SWITCH,
            KNOWN_VLLM,
            version,
        )
