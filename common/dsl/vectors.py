"""Moving a thread's neighbouring elements between memory and registers, in one access."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, const_expr, cute

from twofold.common.dsl.tma import evict_first_if
from twofold.common.dtypes import DSL_TYPE
from twofold.common.memory import ALIGNMENT

Values = list[Float32]
Words = list[Int32]  # elements as they lie in memory

LINE = 128  # bytes in a cache line

# State spaces, with what the caches should do.
GLOBAL = "global"
ONCE = "global.L1::no_allocate"
OFTEN = "global.L1::evict_last"
SHARED = "shared"


def full_width(dtype: torch.dtype) -> int:
    return ALIGNMENT // dtype.itemsize


@dataclass(frozen=True)
class Vector:
    """`width` elements, at an address that is a multiple of their size, or else of 16."""

    dtype: torch.dtype
    width: int

    @property
    def size(self) -> int:
        return self.width * self.dtype.itemsize

    def load(self, address: Int64, space: str = GLOBAL) -> Values:
        return self.unpack(self.load_bits(address, space))

    def load_bits(self, address: Int64, space: str = GLOBAL) -> Words:
        words: Words = []
        for start in range(0, self.size, ALIGNMENT):
            kind, count = _access(min(self.size, ALIGNMENT))
            got = cute.arch.inline_ptx(
                f"ld.{space}.{kind} {_operands('w', 0, count)}, [{{$r0}}];",
                write_only_types=[Int32] * count,
                read_only_args=[address + start],
            )
            words += got if count > 1 else [got]
        return words

    @cute.jit
    def load_bits_or(
        self,
        tensor: Int64,
        offset: Int64,
        default: Constexpr[float],
        space: Constexpr[str] = GLOBAL,
    ) -> Words:
        """From a tensor that may be missing, in which case its address is 0."""
        words = self.pack([Float32(default)] * self.width)
        if tensor != 0:
            words = self.load_bits(tensor + offset, space)
        return words

    def copy_to_shared(self, ends: Sequence[tuple[Int64, Int32]], once: bool) -> None:
        """Starts a copy for each pair of addresses. With `once`, L2 evicts their sources first."""
        if self.size == 2:  # too small for cp.async
            for words, target in [(self.load_bits(source), target) for source, target in ends]:
                self.store_bits(target, words, SHARED)
            return
        name = f"cp.async.{'cg' if self.size == ALIGNMENT else 'ca'}.shared.global"
        operands, policy = f"[{{$r1}}], [{{$r0}}], {self.size}", []
        if once:
            name, operands = f"{name}.L2::cache_hint", f"{operands}, {{$r2}}"
            policy = [evict_first_if(cutlass.Boolean(True))]
        for pair in ends:
            cute.arch.inline_ptx(f"{name} {operands};", read_only_args=[*pair, *policy])

    def store(self, address: Int64, values: Values, space: str = GLOBAL) -> None:
        self.store_bits(address, self.pack(values), space)

    def store_bits(
        self,
        address: Int64,
        words: Sequence[Int32],
        space: str = GLOBAL,
        predicate: cutlass.Boolean | None = None,
    ) -> None:
        kind, count = _access(self.size)
        ptx = f"st.{space}.{kind} [{{$r0}}], {_operands('r', 1, count)};"
        cute.arch.inline_ptx(ptx, read_only_args=[address, *words], predicate=predicate)

    def unpack(self, words: Sequence[Int32]) -> Values:
        if self.dtype == torch.float32:
            return [word.bitcast(Float32) for word in words]
        if self.dtype == torch.bfloat16:
            halves = [half for word in words for half in (word << 16, word & -(1 << 16))]
            return [half.bitcast(Float32) for half in halves[: self.width]]
        halves = [cutlass.Int16(half) for word in words for half in (word, word >> 16)]
        return [Float32(half.bitcast(DSL_TYPE[self.dtype])) for half in halves[: self.width]]

    def pack(self, values: Values) -> Words:
        if self.dtype == torch.float32:
            return [value.bitcast(Int32) for value in values]
        kind = "bf16x2" if self.dtype == torch.bfloat16 else "f16x2"
        ptx = f"cvt.rn.{kind}.f32 {{$w0}}, {{$r1}}, {{$r0}};"
        return [
            cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[low, high])
            for low, high in zip(values[::2], values[1::2] or values, strict=True)
        ]


def _access(size: int) -> tuple[str, int]:
    """PTX's name for an access of `size` bytes, and its count of registers."""
    return {2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size], max(size // 4, 1)


def _operands(role: str, first: int, count: int) -> str:
    names = ", ".join(f"{{${role}{first + i}}}" for i in range(count))
    return f"{{ {names} }}" if count > 1 else names


def pack_fp8(values: list[Float32]) -> list[Int32]:
    """Rounds to E4M3, four values to a word."""
    ptx = """{ .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0};
    cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2};
    mov.b32 {$w0}, {low, high}; }"""
    return [
        cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=values[i : i + 4])
        for i in range(0, len(values), 4)
    ]


def widen(vector: cute.Tensor) -> cute.TensorSSA:
    """In fp32. Left to itself, the compiler spends two instructions on every other bf16."""
    if vector.element_type is not cutlass.BFloat16:
        return vector.load().to(Float32)
    pairs, wide = cute.recast_tensor(vector, Int32), cute.make_rmem_tensor(vector.shape, Float32)
    for i in range(cute.size(pairs)):
        wide[2 * i], wide[2 * i + 1] = Vector(torch.bfloat16, 2).unpack([pairs[i]])
    return wide.load()


@cute.jit
def copy_vector(
    source: cute.Tensor | Int64,
    target: cute.Tensor | Int64,
    wanted: cutlass.Boolean,
    length: Int32,
    aligned: Constexpr[bool],
    first: Constexpr[int] = 0,
    may_branch: Constexpr[bool] = False,
) -> None:
    """A masked move between registers and a row in global memory, from its element `first`.

    What lies past the row's `length` stays as it is. If `aligned`, that is all of it or none.
    An aligned store is of 8 bytes and predicated by hand, unless it `may_branch`: the compiler
    moves the arithmetic under such a branch, which makes a kernel with few spare registers spill.
    """
    loads = isinstance(target, cute.Tensor)
    registers, address = (target, source) if const_expr(loads) else (source, target)
    dtype, count = registers.element_type, cute.size(registers)
    size, step = dtype.width // 8, count if const_expr(aligned) else 1
    if const_expr(aligned and not loads and not may_branch):
        words = cute.recast_tensor(registers, Int32)
        inside = wanted & (length > first)
        Vector(torch.int32, 2).store_bits(address + first, [words[0], words[1]], GLOBAL, inside)
        return
    for i in cutlass.range_constexpr(0, count, step):
        start, alignment = address + (first + i) * size, min(step * size, ALIGNMENT)
        pointer = cute.make_ptr(dtype, start, cute.AddressSpace.gmem, assumed_align=alignment)
        gX, rX = cute.make_tensor(pointer, step), cute.make_tensor(registers.iterator + i, step)
        if wanted & (first + i < length):
            cute.autovec_copy(*((gX, rX) if const_expr(loads) else (rX, gX)))


class Runs(NamedTuple):
    """Which run of `length` elements each lies in, near some start, with 32-bit divisions only."""

    first: Int64
    phase: Uint32
    length: Uint32

    @staticmethod
    def near(start: Int64, length: Int64) -> "Runs":
        first, capped = start // length, cutlass.min(length, 2**30)
        left = cutlass.min((first + 1) * length - start, capped)
        return Runs(first, Uint32(capped - left), Uint32(capped))

    def at(self, distance: Int32) -> Int64:
        """For an element less than 2^30 past the start."""
        return self.first + Int64((self.phase + Uint32(distance)) // self.length)
