"""Compiling ahead of time, so that no call stalls for a kernel."""

from collections.abc import Iterable

import torch

from twofold.common.device import card_of, require_cuda
from twofold.common.dtypes import FLOATS, require_dtype
from twofold.common.jit import cache
from twofold.common.program import Program, load
from twofold.nn.weights import float_dtype
from twofold.precompile.pool import build_all, missing
from twofold.precompile.programs import model_programs, paged_programs, programs_for

__all__ = ["load_all", "model_programs", "programs_for", "warm_up"]


def warm_up(
    model: torch.nn.Module,
    *,
    dtype: torch.dtype | None = None,
    paged_head_dim: int | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compiles and loads every kernel that the model's FP8 layers can need, at any input size.

    That includes the backward pass of layers from `convert_for_training` and, if the model is in
    training mode, of frozen ones. It does not run the model. Returns how many kernels were not in
    the cache.

    Args:
        dtype: That of the activations. By default autocast's if it is on, or else the model's.
        paged_head_dim: Adds `paged_attention` and `write_kv_cache` for heads of this size.
        jobs: Processes to compile in. By default one a core, up to 16.
        progress: Show a progress bar on stderr, if there is anything to compile.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise ValueError(f"jobs must be an integer above 0; got {jobs!r}")
    if dtype is None:
        autocast = torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda") if autocast else float_dtype(model)
    require_dtype("dtype", dtype, FLOATS)
    require_cuda("warm_up (unlike `twofold compile --model`)")
    devices = {x.get_device() for x in model.parameters() if x.is_cuda}
    compiled, trains = 0, model.training and any(x.requires_grad for x in model.parameters())
    for device in sorted(devices) or [torch.cuda.current_device()]:
        programs = model_programs(model, card_of(device), dtype, trains)
        if paged_head_dim is not None:
            programs += paged_programs(card_of(device), dtype, paged_head_dim)
        if not programs:
            raise ValueError("the model has no layer of twofold's: call twofold.convert first")
        compiled += load_all(programs, device, jobs, progress)
    return compiled


def load_all(
    programs: Iterable[Program], device: int, jobs: int | None = None, progress: bool = True
) -> int:
    """Loads the programs for a GPU. Builds those that the cache lacks, and returns their count."""
    distinct, arch = list(dict.fromkeys(programs)), card_of(device).arch
    wanted = missing(distinct, arch)
    try:
        cache.require_writable()
    except OSError:
        pass  # Other processes could not hand their work over, so `load` compiles them here.
    else:
        build_all(wanted, arch, jobs, progress)
    with torch.cuda.device(device):
        for program in distinct:
            load(program, arch)
    return len(wanted)
