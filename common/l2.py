"""What a copy tells L2 about the lines that it touches."""

import cutlass
from cutlass import Boolean, Int64

# What PTX's createpolicy gives for these two priorities.
_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


def evict_first_if(condition: Boolean) -> Int64:
    return Int64(cutlass.select_(condition, Int64(_EVICT_FIRST), Int64(_EVICT_NORMAL)))
