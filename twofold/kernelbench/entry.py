"""An entry of the table, and a case: that entry at one size, in one dtype, on one device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from twofold.common.arith import ceil_div

Shape = tuple[int, ...]
Build = Callable[..., nn.Module]
Parts = Iterator[tuple[tuple[slice, ...], Tensor]]  # of an output, each with its index

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SLICE = 2**27  # elements: 1 GiB in float64


class Structure(NamedTuple):
    """What every input is made into."""

    apply: Callable[[Tensor], Tensor]
    source: str  # the same, as Python
    triangular: bool = False


@dataclass(frozen=True)
class Entry:
    name: str
    reference: type[nn.Module]
    dims: str  # of the inputs and the output, as for einsum
    full: tuple[Shape, ...]
    small: tuple[Shape, ...]
    op: Callable[..., Any]  # makes the op that solves it, from the init arguments
    # The op's, from the reference model, which holds the weights, and the inputs.
    arguments: Callable[..., tuple[Any, ...]] = lambda model, *inputs: inputs
    init: Callable[[Shape], tuple[Any, ...]] = lambda shape: ()  # from the first input's
    numbers: tuple[float, ...] = ()  # inputs that follow the tensors
    structure: Structure | None = None
    # The dim along which results are independent, so that the reference can work in slices. By
    # default the output's first; "" for none. Weights are sliced too, unless it is the first.
    cut: str | None = None
    exact: Callable[..., Parts] | None = None  # for a large entry with no such dim
    warning: str | None = None  # why it is known to be broken


class Solution(nn.Module):
    """An entry's op, in the form of a candidate."""

    def __init__(self, entry: Entry, *init: Any) -> None:
        super().__init__()
        self.model, self.op, self.arguments = (
            entry.reference(*init),
            entry.op(*init),
            entry.arguments,
        )

    def forward(self, *inputs: Any) -> Any:
        return self.op(*self.arguments(self.model, *inputs))

    @torch.no_grad()
    def compile_for(self, *inputs: Any) -> None:
        self.op.compile_for(*self.arguments(self.model, *inputs))


@dataclass(frozen=True)
class Case:
    entry: Entry
    full: bool
    dtype: torch.dtype = torch.float32
    device: str = "cuda"

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.entry.full if self.full else self.entry.small

    @property
    def init(self) -> tuple[Any, ...]:
        return self.entry.init(self.shapes[0])

    @property
    def output_shape(self) -> Shape:
        return tuple(self._sizes[dim] for dim in self._dims[-1])

    @property
    def flops(self) -> int:
        """Of matrix products only."""
        if self._triangular:
            return 2 * math.comb(self.shapes[0][0] + 2, 3)
        sums = len(self._sizes) > len(self.output_shape)
        return 2 * math.prod(self._sizes.values()) if sums else 0

    @property
    def bytes(self) -> int:
        """The inputs, the weights and the output, once each."""
        with torch.device("meta"):
            weights = [x.numel() for x in self.entry.reference(*self.init).parameters()]
        inputs = [math.comb(s[0] + 1, 2) if self._triangular else math.prod(s) for s in self.shapes]
        return self.dtype.itemsize * sum([*inputs, *weights, math.prod(self.output_shape)])

    def model(self, build: Build | None = None) -> nn.Module:
        """By default, the reference. As in KernelBench, it stays in training mode."""
        return (build or self.entry.reference)(*self.init).to(self.device, self.dtype)

    def solution(self, *init: Any) -> Solution:
        return Solution(self.entry, *init)

    def draw(self, seed: int, strict: bool = False) -> list[Any]:
        """KernelBench's inputs, uniform on [0, 1), or the strict check's, 3 x randn."""
        rng, tensors = torch.Generator(self.device).manual_seed(seed), []
        for shape in self.shapes:
            x = torch.empty(shape, dtype=torch.float32, device=self.device)
            x = x.normal_(0, 3, generator=rng) if strict else x.uniform_(generator=rng)
            if self.entry.structure:
                x = self.entry.structure.apply(x)
            tensors.append(x.to(self.dtype).contiguous())
        return [*tensors, *self.entry.numbers]

    def exact(self, reference: nn.Module, inputs: list[Any]) -> Parts:
        """The reference's output in float64. A slice at a time, since the whole may not fit."""
        if self.entry.exact:
            yield from self.entry.exact(*inputs)
            return
        *of_inputs, of_output = self._dims
        cut = of_output[0] if self.entry.cut is None else self.entry.cut
        length = self._sizes.get(cut, 1)
        slices = ceil_div(max(map(math.prod, (*self.shapes, self.output_shape))), SLICE)
        step = ceil_div(length, slices)
        for start in range(0, length, step):
            part = slice(start, start + step)
            *indices, index = (
                tuple(part if dim == cut else slice(None) for dim in dims) for dims in self._dims
            )
            arguments = [x[at].double() for x, at in zip(inputs, indices, strict=False)]
            state = {
                name: (x[part] if cut in set(of_output[1:]) else x).to(torch.float64, copy=True)
                for name, x in reference.state_dict().items()
                if x.is_floating_point()
            }
            arguments += inputs[len(of_inputs) :]
            yield index, torch.func.functional_call(reference, state, tuple(arguments))

    @property
    def _dims(self) -> list[str]:
        return self.entry.dims.replace("->", ",").split(",")

    @property
    def _sizes(self) -> dict[str, int]:
        sizes = (size for shape in self.shapes for size in shape)
        return dict(zip("".join(self._dims[:-1]), sizes, strict=True))

    @property
    def _triangular(self) -> bool:
        return bool(self.entry.structure and self.entry.structure.triangular)
