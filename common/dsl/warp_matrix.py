"""A warp's matrix instructions, on words in registers: ldmatrix, stmatrix and mma.sync."""

import torch
from cutlass import Float32, Int32, cute

from twofold.common.dsl.vectors import Values, Words


def load_matrices(address: Int32, transposed: bool = False) -> Words:
    """Four 8x8 matrices of 16-bit elements. Lane l addresses row l % 8 of matrix l // 8."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16"
    ptx = f"{name} {{ {{$w0}}, {{$w1}}, {{$w2}}, {{$w3}} }}, [{{$r0}}];"
    return list(cute.arch.inline_ptx(ptx, write_only_types=[Int32] * 4, read_only_args=[address]))


def store_matrices(address: Int32, words: Words) -> None:
    ptx = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };"
    cute.arch.inline_ptx(ptx, read_only_args=[address, *words])


def transpose_matrix(word: Int32) -> Int32:
    """Of an 8x8 matrix of 16-bit elements, in which each quad has a row."""
    ptx = "movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};"
    return cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[word])


def fp8_to_f16(word: Int32) -> Words:
    """Four E4M3 values as two pairs of fp16, which holds them exactly."""
    ptx = """{ .reg .b16 low, high;
    mov.b32 {low, high}, {$r0};
    cvt.rn.f16x2.e4m3x2 {$w0}, low;
    cvt.rn.f16x2.e4m3x2 {$w1}, high; }"""
    return list(cute.arch.inline_ptx(ptx, write_only_types=[Int32] * 2, read_only_args=[word]))


def pack_f16(low: Float32, high: Float32) -> Int32:
    ptx = "cvt.rn.satfinite.f16x2.f32 {$w0}, {$r1}, {$r0};"
    return cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[low, high])


def mma_f16(a: Words, b: Words, c: Values) -> Values:
    return mma_16_bit(torch.float16, a, b, c)


def mma_16_bit(dtype: torch.dtype, a: Words, b: Words, c: Values) -> Values:
    """c + a b, for a (16, 16) and b (16, 8) in bf16 or fp16."""
    kind = "bf16" if dtype == torch.bfloat16 else "f16"
    ptx = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 " + (
        "{ {$w0}, {$w1}, {$w2}, {$w3} }, { {$r0}, {$r1}, {$r2}, {$r3} }, { {$r4}, {$r5} }, "
        "{ {$r6}, {$r7}, {$r8}, {$r9} };"
    )
    arguments = [*a, *b, *c]
    return list(cute.arch.inline_ptx(ptx, write_only_types=[Float32] * 4, read_only_args=arguments))
