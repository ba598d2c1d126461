"""The first-use check: these kernels have never been run, so each must get a small case right."""

import functools
import warnings
from typing import Any

import torch

from twofold.blackwell.kernel.dense_gemm.config import MAX_STAGES, SCALE_STAGES, KernelTraits
from twofold.blackwell.kernel.dense_gemm.launch import Plan, bind, launcher
from twofold.common.device import BLACKWELL
from twofold.common.gemm.case import Case
from twofold.common.gemm.kernel import Launcher
from twofold.common.gemm.problem import Problem
from twofold.common.jit import cache
from twofold.common.program import entry_name

_RIGHT = b"right"
_CLUSTERS = 1  # so that it takes enough tiles to go round every pipeline

_verdicts: dict[str, bytes] = {}  # The cache may not be writable.


def checked_launcher(problem: Problem, plan: Plan, device: int, salt: str = "") -> Launcher:
    """As `launcher`, but raises if the kernel fails its check. In a graph capture that waits."""
    _warn()
    launch = launcher(problem, plan, device, salt)
    if checked := _passes(problem, plan, device, salt):
        return launch

    def check_when_possible(*args: Any) -> None:
        nonlocal checked
        checked = checked or _passes(problem, plan, device, salt)
        launch(*args)

    return check_when_possible


def sample_for(traits: KernelTraits) -> Case:
    """Two batches of 2 x 2 cluster tiles, with an edge inside a tile on every side."""
    tiling = traits.config.tiling
    m, n = (2 * size * ctas - 48 for size, ctas in zip(tiling.tile, tiling.cluster, strict=True))
    return Case.of_variant(
        m + 3, n, max(MAX_STAGES, SCALE_STAGES) * traits.variant.tile_k + 48, 2, traits.variant
    )


def _passes(problem: Problem, plan: Plan, device: int, salt: str) -> bool:
    """False if there is no verdict yet, and a graph capture keeps us from finding one."""
    program, card = plan.program(problem), torch.cuda.get_device_name(device)
    key = entry_name(program, BLACKWELL, salt), card  # The card's name tells sm_103 apart.
    name = f"checked-{cache.digest_of(key)}.txt"

    def check(reason: str) -> bytes:
        cache.log.info("checking on first use, as %s: %r", reason, program)
        sample = sample_for(program.traits)
        launch = bind(sample.problem, plan, device, salt, _CLUSTERS)
        try:
            sample.check(launch, tolerance=0)
        except AssertionError as mismatch:
            return str(mismatch).encode()
        return _RIGHT

    if name not in _verdicts:
        if (found := cache.fetch_unless_capturing(name, check)) is None:
            return False
        _verdicts[name] = found
    if _verdicts[name] != _RIGHT:
        raise RuntimeError(
            f"a Blackwell kernel of twofold gave a wrong result on its first use on {card}, so it "
            f"will not be used: {_verdicts[name].decode()}. Please report this, with the output of "
            f"`twofold doctor`. The kernel is {program!r}. To check it again, delete "
            f"{cache.cache_dir() / name} and restart."
        )
    return True


@functools.cache
def _warn() -> None:
    warnings.warn(
        "twofold's Blackwell kernels compile, but have never been run by their authors. Each is "
        "checked on a small product when it is first used.",
        stacklevel=1,
    )
