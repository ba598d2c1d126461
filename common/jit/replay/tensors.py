"""A stand-in for a tensor: symbolic sizes, strides and address, and the views that torch has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from twofold.common.jit.replay.symbols import Symbol


class Shape(tuple[Any, ...]):
    """As `torch.Size`, which can hold only plain integers."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found


@dataclass(eq=False)
class Storage:
    """The real tensor that views are made of: an argument, or one that the replay allocates."""

    recording: Any
    name: str
    shape: Shape
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    address: Symbol
    offset: Any = 0  # the real tensor's `storage_offset()`


def contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(size or 1 for size in shape[dim + 1 :]) for dim in range(len(shape)))


def _sizes(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch takes them one by one, or as a sequence."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


class View:
    """The part of `torch.Tensor`'s interface that host code may use while it is recorded."""

    _storage: Storage
    _shape: Shape
    _strides: tuple[Any, ...]
    _offset: Any  # in elements
    _whole: bool  # whether it shows each element of the storage once

    shape = property(lambda self: self._shape)
    ndim = property(lambda self: len(self._shape))
    dtype = property(lambda self: self._storage.dtype)
    device = property(lambda self: self._storage.device)
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_meta = property(lambda self: self.device.type == "meta")
    mT = property(lambda self: self.transpose(-2, -1))

    def __len__(self) -> int:
        raise TypeError("len() cannot give a symbolic size: use .shape[0]")

    def __repr__(self) -> str:
        return f"SymbolicTensor({self.shape}, {self.stride()}, {self.dtype})"

    def dim(self) -> int:
        return len(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> Any:
        return self._shape.numel()

    def element_size(self) -> int:
        return self._storage.dtype.itemsize

    def data_ptr(self) -> Any:
        return self._storage.address + self._offset * self.element_size()

    def storage_offset(self) -> Any:
        return self._storage.offset + self._offset

    def get_device(self) -> int:
        return int(self._storage.recording.device_index())

    def is_contiguous(self) -> bool:
        expected = zip(self._shape, self._strides, contiguous_strides(self._shape), strict=True)
        return 0 in self._shape or all(got == want or size == 1 for size, got, want in expected)

    # Views

    def _with(self, dims: Sequence[tuple[Any, Any]], offset: Any = 0, whole: bool = True) -> Any:
        shape, strides = Shape(size for size, _ in dims), tuple(stride for _, stride in dims)
        start = self._offset + offset
        return SymbolicTensor.of(self._storage, shape, strides, start, self._whole and whole)

    def _dims(self) -> list[tuple[Any, Any]]:
        return list(zip(self._shape, self._strides, strict=True))

    def detach(self) -> Self:
        return self

    def as_strided(self, size: Any, stride: Any) -> Any:
        return self._with(list(zip(size, stride, strict=True)), whole=False)

    def permute(self, *order: Any) -> Any:
        return self._with([self._dims()[dim] for dim in _sizes(order)])

    def transpose(self, first: int, second: int) -> Any:
        dims = self._dims()
        dims[first], dims[second] = dims[second], dims[first]
        return self._with(dims)

    def t(self) -> Any:
        return self.mT if self.dim() == 2 else self

    def movedim(self, source: int, destination: int) -> Any:
        dims = self._dims()
        dims.insert(destination % self.dim(), dims.pop(source))
        return self._with(dims)

    def unsqueeze(self, dim: int) -> Any:
        dims, dim = self._dims(), dim % (self.dim() + 1)
        dims.insert(dim, (1, math.prod(dims[dim]) if dim < len(dims) else 1))
        return self._with(dims)

    def expand(self, *sizes: Any) -> Any:
        sizes = _sizes(sizes)
        dims = [(1, 0)] * (len(sizes) - self.dim()) + self._dims()
        for dim, size in enumerate(sizes):
            if size >= 0 and size != dims[dim][0]:
                if dims[dim][0] != 1:
                    raise RuntimeError(f"shape {self.shape} cannot be expanded to {sizes}")
                dims[dim] = size, 0
        return self._with(dims, whole=False)

    def __getitem__(self, index: Any) -> Any:
        """By integers, slices with a step of 1, None and `...`."""
        items = list(index) if isinstance(index, tuple) else [index]
        rest = [slice(None)] * (self.dim() - sum(x is not None and x is not ... for x in items))
        gap = next((i for i, x in enumerate(items) if x is ...), len(items))
        items[gap : gap + 1] = rest
        old, dims, offset = self._dims(), [], 0
        for item in items:
            if item is None:
                dims.append((1, math.prod(old[0]) if old else 1))
                continue
            size, stride = old.pop(0)
            if isinstance(item, slice) and item.step is None:
                start, stop = _clamped(item.start, 0, size), _clamped(item.stop, size, size)
                dims.append((max(stop - start, 0), stride))
            else:
                start = item + size * (item < 0)
                if not 0 <= start < size:
                    raise IndexError(f"index {index} is out of range for shape {self.shape}")
            offset += start * stride
        return self._with(dims, offset, whole=False)

    def view(self, *sizes: Any) -> Any:
        if (found := self._viewed(_sizes(sizes))) is None:
            raise RuntimeError(f"{self} has no view of shape {_sizes(sizes)}")
        return found

    def reshape(self, *sizes: Any) -> Any:
        found = self._viewed(_sizes(sizes))
        return self.contiguous().view(*sizes) if found is None else found

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        shape, end = self._shape, end_dim % max(self.dim(), 1) + 1
        return self.reshape(*shape[:start_dim], shape[start_dim:end].numel(), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Any:
        dims, dim = self._dims(), dim % self.dim()
        (length, stride), known = dims[dim], math.prod(size for size in sizes if size >= 0)
        sizes = [size if size >= 0 else length // known for size in sizes]
        if math.prod(sizes) != length:
            raise RuntimeError(f"dimension {dim} of {self.shape} cannot be unflattened to {sizes}")
        steps = (step * stride for step in contiguous_strides(sizes))
        dims[dim : dim + 1] = zip(sizes, steps, strict=True)
        return self._with(dims)

    def split_with_sizes(self, split_sizes: Sequence[Any], dim: int = 0) -> list[Any]:
        dims, dim, parts, start = self._dims(), dim % self.dim(), [], 0
        length, stride = dims[dim]
        if sum(split_sizes) != length or any(size < 0 for size in split_sizes):
            raise RuntimeError(f"dimension {dim} of {self.shape} cannot be split as {split_sizes}")
        for size in split_sizes:
            dims[dim] = size, stride
            parts.append(self._with(dims, start * stride, whole=False))
            start += size
        return parts

    def chunk(self, chunks: int, dim: int = 0) -> list[Any]:
        length = self._shape[dim]
        size = (length + chunks - 1) // chunks
        starts = [i * size for i in range(chunks) if i * size < length or length == 0]
        return self.split_with_sizes([min(size, length - start) for start in starts], dim)

    def _viewed(self, sizes: tuple[Any, ...]) -> Any:
        known = math.prod(size for size in sizes if size >= 0)
        sizes = tuple(size if size >= 0 else self.numel() // known for size in sizes)
        if math.prod(sizes) != self.numel():
            raise RuntimeError(f"shape {self.shape} cannot be viewed as {sizes}")
        if self.is_contiguous():
            return self._with(list(zip(sizes, contiguous_strides(sizes), strict=True)))
        # Each new dimension must lie inside one run of evenly spaced elements.
        runs: list[tuple[Any, Any]] = []
        for size, stride in (dim for dim in self._dims() if dim[0] != 1):
            merges = runs and runs[-1][1] == size * stride
            runs.append((size * runs.pop()[0] if merges else size, stride))
        dims, (length, step), taken = [], runs.pop(), 1
        for size in reversed(sizes):
            if taken == length and runs and size != 1:
                (length, step), taken = runs.pop(), 1
            dims.append((size, step * taken))
            if (taken := taken * size) > length:
                return None
        return self._with(dims[::-1])

    # New tensors and copies

    def new_empty_strided(self, shape: Any, strides: Any, dtype: torch.dtype | None = None) -> Any:
        return self._storage.recording.allocate(shape, strides, dtype or self.dtype)

    def new_empty(self, *sizes: Any, dtype: torch.dtype | None = None) -> Any:
        return self.new_empty_strided(_sizes(sizes), contiguous_strides(_sizes(sizes)), dtype)

    def new_zeros(self, *sizes: Any, dtype: torch.dtype | None = None) -> Any:
        return self.new_empty(*sizes, dtype=dtype).zero_()

    def new_full(self, shape: Any, value: Any, dtype: torch.dtype | None = None) -> Any:
        return self.new_empty(shape, dtype=dtype).fill_(value)

    def clone(self) -> Any:
        return self.new_empty(self._shape).copy_(self)

    def contiguous(self) -> Any:
        return self if self.is_contiguous() else self.clone()

    def to(self, dtype: torch.dtype) -> Any:
        return self if dtype == self.dtype else self.new_empty(self._shape, dtype=dtype).copy_(self)

    def float(self) -> Any:
        return self.to(torch.float32)

    def copy_(self, source: Any) -> Self:
        self._storage.recording.add(torch.Tensor.copy_, self, source)
        return self

    def fill_(self, value: Any) -> Self:
        self._storage.recording.add(torch.Tensor.fill_, self, value)
        return self

    def zero_(self) -> Self:
        self._storage.recording.add(torch.Tensor.zero_, self)
        return self


def _clamped(index: Any, default: Any, size: Any) -> Any:
    if index is None:
        return default
    return max(index + size, 0) if index < 0 else min(index, size)


class SymbolicTensor(View, torch.Tensor):  # type: ignore[misc]
    """It passes for a tensor, but has no values, so torch's own functions refuse it."""

    @staticmethod
    def of(storage: Storage, shape: Shape, strides: Any, offset: Any, whole: bool) -> Any:
        x = _NOTHING.as_subclass(SymbolicTensor)
        x._storage, x._shape, x._strides = storage, shape, strides
        x._offset, x._whole = offset, whole
        return x

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(
            f"{torch.overrides.resolve_name(func) or func} cannot be recorded: use the "
            "methods in common/jit/replay/tensors.py, or pass it to defer()"
        )


_NOTHING = torch.empty(0, device="meta")
