"""Pointer chasing, which shows latency because no load can start before the last has ended."""

import torch

from twofold.common.device import MOST_SMEM, require_cuda
from twofold.common.kernel.probes.memory import ChaseShared
from twofold.measure.checks import require_count

_MOST = 2**31 - 1


def sattolo_ring(n: int, device: torch.device | str) -> torch.Tensor:
    """int32 indices that form one random cycle: ring[i] is the slot after i."""
    require_count("n", n, 2, _MOST)
    # Closing a random order into a loop draws from the same cycles as Sattolo's shuffle does.
    order = torch.randperm(n, device="cpu", generator=torch.Generator().manual_seed(n))
    ring = torch.empty_like(order)
    ring[order] = order.roll(-1)
    return ring.to(device, torch.int32)


def chase_shared(ring: torch.Tensor, hops: int, out: torch.Tensor) -> None:
    """Follows `ring` from slot 0 in shared memory. out[0] gets the cycles, out[1] the last slot."""
    if not isinstance(ring, torch.Tensor) or ring.dtype != torch.int32 or ring.dim() != 1:
        raise ValueError("ring must be a 1-D int32 tensor, as sattolo_ring makes")
    _require_room(ring, MOST_SMEM)
    if not len(ring) or ring.min() < 0 or ring.max() >= len(ring):
        raise ValueError(f"ring must hold indices of its own {len(ring)} slots")
    require_count("hops", hops, 0, _MOST)
    if not isinstance(out, torch.Tensor) or out.dtype != torch.int64 or out.dim() != 1:
        raise ValueError("out must be a 1-D int64 tensor")
    if len(out) < 2:
        raise ValueError(f"out must have room for 2 values; it has {len(out)}")
    require_cuda("chase_shared")
    if not out.is_cuda:
        raise ValueError(f"out must be on a CUDA device; it is on {out.device}")
    with torch.cuda.device(out.device):
        facts = torch.cuda.get_device_properties()
        room = facts.shared_memory_per_multiprocessor - 1024  # The system keeps the rest.
        _require_room(ring, room)
        result = out.new_full((2,), len(ring))
        ChaseShared(room // 4).launcher(ring.to(out.device).contiguous(), result, hops)()
        out[:2] = result


def _require_room(ring: torch.Tensor, smem_bytes: int) -> None:
    if ring.nbytes > smem_bytes:
        raise ValueError(f"ring has {len(ring)} slots, and shared memory holds {smem_bytes // 4}")
