"""The vLLM plug-in: its FP8 and 4-bit linear layers and experts on twofold's kernels.

vLLM still creates, loads and shards the weights. Start at `hooks.py`.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import twofold
import twofold.ops

SWITCH = "TWOFOLD_VLLM"
FOUR_BIT = "TWOFOLD_VLLM_4BIT"  # takes 4-bit layers that expect 16-bit activations too
TAKEN = "Taken by twofold"  # in the log, where `twofold check-vllm` looks for it
FUSED = "Fused by twofold"

log = logging.getLogger("vllm.twofold")  # under vLLM's logger, for its handlers and level


def switch_on() -> None:
    with using_vllm_internals():
        importlib.import_module(f"{__name__}.hooks").install()


@functools.cache
def fingerprint() -> str:
    """Of the code that decides what is in a compiled graph, for the keys of vLLM's caches."""
    folders = Path(__file__).parent, Path(twofold.ops.__file__).parent
    sources = b"".join(path.read_bytes() for x in folders for path in sorted(x.glob("*.py")))
    return f"{twofold.__version__}-{hashlib.sha256(sources).hexdigest()[:16]}"


def cannot_serve(reason: str) -> RuntimeError:
    return RuntimeError(
        f"{SWITCH}=1, but twofold cannot serve: {reason}. Unset {SWITCH} to run vLLM's own kernels"
    )


@contextlib.contextmanager
def using_vllm_internals() -> Iterator[None]:
    """Explains a failure of start-up code that rests on names which vLLM is free to change."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        version = importlib.metadata.version("vllm")
        raise cannot_serve(f"vLLM {version} lacks something that it uses ({error})") from error


def follow(owner: Any, name: str, hook: Callable[..., None], count: int = 1) -> None:
    """Has each call of the owner's function end with `hook`, which gets its first arguments."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def followed(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)
        with using_vllm_internals():
            hook(*args[:count])

    setattr(owner, name, followed)
