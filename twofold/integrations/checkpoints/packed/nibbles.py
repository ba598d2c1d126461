"""4-bit codes, two to a byte with the first in the low nibble, and so eight to an int32."""

import torch
from torch.nn import functional

OFFSET = 8  # Checkpoints store INT4 codes and zero points plus this, so that none is negative.
SIGN_BITS = 0x88  # Flipping these takes a byte of such codes to two's complement, and back.


def split(words: torch.Tensor) -> torch.Tensor:
    """uint8, with one code to an element."""
    # Flattened first, as a "contiguous" column may have any stride, which `view` refuses.
    pairs = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join(codes: torch.Tensor) -> torch.Tensor:
    """Undoes `split`, as int32. Zeros fill the last word."""
    codes = functional.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 8))
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
