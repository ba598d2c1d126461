"""The static activation scales of layers that run as one GEMM, which can apply only one scale."""

from collections.abc import Sequence

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.dlpack import from_dlpack

from twofold.nn.writes import is_unwritten, watch

Tensor = torch.Tensor


def are_equal(scales: Sequence[Tensor]) -> bool:
    """Whether the scales have one value. This waits for the GPU."""
    return len({x.is_meta or x.item() for x in scales}) == 1


class SharedScale:
    """Follows whether the scales are equal, and reads their values only after a write."""

    def __init__(self) -> None:
        self._compared: Sequence[Tensor] = ()
        # The first scale's memory under a storage of its own, so that a launch is no write.
        self.alias: Tensor | None = None

    def applies(self, scales: Sequence[Tensor]) -> bool:
        """Never in compiled code or in a graph, which would replay past a later write."""
        if torch.compiler.is_compiling() or get_proxy_mode() or torch._C._is_tracing():
            return False
        if scales[0].is_meta or (scales[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        same = list(map(id, scales)) == list(map(id, self._compared))
        if not (same and all(map(is_unwritten, scales))):
            self._compared = scales
            self.alias = from_dlpack(scales[0].detach()) if are_equal(scales) else None
            for x in scales:
                watch(x)
        return self.alias is not None
