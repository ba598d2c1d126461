"""How tensors lie in memory: what TMA can address, and what overlaps."""

import torch

from twofold.common.arith import round_up

ALIGNMENT = 16  # bytes; TMA needs it of every start and stride
_MAX_STRIDE = 2**40  # bytes; TMA's limit


def pitch_of(width: int, dtype: torch.dtype) -> int:
    """The least distance between rows, in elements, that keeps them aligned."""
    return round_up(width, ALIGNMENT // dtype.itemsize)


def addressable(x: torch.Tensor) -> bool:
    """Whether TMA can reach x in place: contiguous rows, with an aligned start and strides."""
    width, size = x.shape[-1], x.element_size()
    strides = [stride for count, stride in zip(x.shape[:-1], x.stride(), strict=False) if count > 1]
    return (
        (width == 1 or x.stride(-1) == 1)
        and x.data_ptr() % ALIGNMENT == 0
        and all(width <= stride < _MAX_STRIDE // size for stride in strides)
        and all(stride * size % ALIGNMENT == 0 for stride in strides)
    )


def new_aligned(x: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A new tensor on x's device, whose rows are padded just enough for TMA."""
    pitch = pitch_of(shape[-1], dtype)
    padded = x.new_empty((*shape[:-1], pitch), dtype=dtype)
    return padded if pitch == shape[-1] else padded[..., : shape[-1]]


def aligned_copy(x: torch.Tensor) -> torch.Tensor:
    return new_aligned(x, x.shape, x.dtype).copy_(x)


def aligned(x: torch.Tensor) -> torch.Tensor:
    """x itself if TMA can reach it, and otherwise a copy."""
    return x if addressable(x) else aligned_copy(x)


def address_of(x: torch.Tensor | None) -> int:
    """For a kernel's argument, where 0 stands for a missing tensor."""
    return 0 if x is None else x.data_ptr()


def extent(x: torch.Tensor) -> int:
    """Bytes from the start of x's first element to the end of its last."""
    last = sum((count - 1) * stride for count, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0


def overlaps_itself(x: torch.Tensor) -> bool:
    """Whether two of x's elements may share an address, as after `expand` or `unfold`."""
    reach = 0
    for stride, count in sorted(zip(x.stride(), x.shape, strict=True)):
        if count > 1 and stride <= reach:
            return x.numel() > 0
        reach += (count - 1) * stride
    return False


def overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether x and y may share a byte. Separate columns of one buffer are told apart."""
    gap = y.data_ptr() - x.data_ptr()
    # One comparison for both sides, so that a recording holds whichever tensor comes first.
    between_centres, spans = abs(2 * gap + extent(y) - extent(x)), extent(x) + extent(y)
    if not (x.numel() and y.numel() and between_centres < spans):
        return False
    pitches = [stride * t.element_size() for t in (x, y) for stride in t.stride() if stride]
    return not any(_reach(x, pitch) <= gap % pitch <= pitch - _reach(y, pitch) for pitch in pitches)


def same_view(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether each element of x is the same element of y."""
    dims = zip(x.shape, x.stride(), y.stride(), strict=False)
    alike = (x.data_ptr(), x.dtype, x.shape) == (y.data_ptr(), y.dtype, y.shape)
    return alike and all(of_x == of_y or size == 1 for size, of_x, of_y in dims)


def _reach(x: torch.Tensor, pitch: int) -> int:
    """The extent of x, counted modulo `pitch` bytes."""
    size = x.element_size()
    dims = zip(x.shape, x.stride(), strict=True)
    return size + sum((count - 1) * (stride * size % pitch) for count, stride in dims)
