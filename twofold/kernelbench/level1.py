"""Problems 1 to 40 of KernelBench's level 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from twofold.kernelbench import references as ref
from twofold.kernelbench.entry import SLICE, Entry, Parts, Shape, Structure
from twofold.ops.elementwise import ElementwiseOp
from twofold.ops.matmul import MatmulOp
from twofold.ops.matvec import MatvecOp
from twofold.ops.norms import BatchNormOp, GroupNormOp, InstanceNormOp, LayerNormOp, NormalizeOp
from twofold.ops.softmax import SoftmaxOp

_SYMMETRIC = Structure(lambda x: (x + x.T) / 2, "(x + x.T) / 2")
_UPPER = Structure(torch.triu, "x.triu()", triangular=True)
_LOWER = Structure(torch.tril, "x.tril()", triangular=True)

# Full shapes, then small ones. Those keep what is awkward: odd sizes, and long sums.
_SQUARES = "4096x4096, 4096x4096", "384x384, 384x384"
_WIDE_ROWS = "4096x393216", "3x393216"
_ODD_ROWS = "32768x65535", "5x65535"
_IMAGES = "112x64x512x512", "3x64x48x64"


def _entry(
    file: str,
    reference: type[nn.Module],
    dims: str,
    full: str,
    small: str,
    op: Callable[..., Any],
    **more: Any,
) -> Entry:
    def shapes(text: str) -> tuple[Shape, ...]:
        return tuple(tuple(map(int, shape.split("x"))) for shape in text.split(","))

    return Entry(f"level1/{file}.py", reference, dims, shapes(full), shapes(small), op, **more)


def _product(
    file: str,
    full: str,
    small: str,
    reference: type[nn.Module] = ref.Matmul,
    dims: str = "mk,kn->mn",
    op: Callable[..., Any] = MatmulOp,
    **more: Any,
) -> Entry:
    return _entry(file, reference, dims, full, small, op, **more)


def _activation(file: str, reference: type[nn.Module], function: str, **more: Any) -> Entry:
    shapes = _WIDE_ROWS[0], "37x4099"
    return _entry(file, reference, "mn->mn", *shapes, lambda *_: ElementwiseOp(function), **more)


def _on_rows(
    file: str, reference: type[nn.Module], shapes: tuple[str, str], op: Callable[..., Any]
) -> Entry:
    return _entry(file, reference, "mn->mn", *shapes, op)


def _on_images(
    file: str,
    reference: type[nn.Module],
    op: Callable[..., Any],
    init: Callable[[Shape], tuple[Any, ...]] = lambda shape: (shape[1],),
    shapes: tuple[str, str] = _IMAGES,
    **more: Any,
) -> Entry:
    return _entry(file, reference, "nchw->nchw", *shapes, op, init=init, **more)


def _exact_frobenius(x: Tensor) -> Parts:
    step = max(SLICE // x[0].numel(), 1)
    parts = [slice(start, start + step) for start in range(0, len(x), step)]
    norm = torch.stack([x[part].double().square().sum() for part in parts]).sum().sqrt()
    return (((part,), x[part].double() / norm) for part in parts)


LEVEL1 = (
    _product("1_Square_matrix_multiplication_", *_SQUARES),
    _product("2_Standard_matrix_multiplication_", "2048x8192, 8192x4096", "128x1024, 1024x256"),
    _product(
        "3_Batched_matrix_multiplication",
        "128x512x1024, 128x1024x2048",
        "3x64x128, 3x128x256",
        ref.BatchedMatmul,
        "bmk,bkn->bmn",
    ),
    _product(
        "4_Matrix_vector_multiplication_",
        "2048x1048576, 1048576x1",
        "9x131072, 131072x1",
        op=MatvecOp,
    ),
    _entry(
        "5_Matrix_scalar_multiplication",
        ref.TimesNumber,
        "mn->mn",
        "65536x16384",
        "257x1023",
        partial(ElementwiseOp, "mul"),
        numbers=(3.14,),
    ),
    _product("6_Matmul_with_large_K_dimension_", "256x524288, 524288x256", "32x65536, 65536x32"),
    _product("7_Matmul_with_small_K_dimension_", "32768x64, 64x32768", "512x64, 64x512"),
    _product("8_Matmul_with_irregular_shapes_", "8205x2949, 2949x5921", "269x133, 133x417"),
    _product("9_Tall_skinny_matrix_multiplication_", "32768x32, 32x32768", "512x32, 32x512"),
    _product(
        "10_3D_tensor_matrix_multiplication",
        "16x1024x2048, 2048x768",
        "3x100x256, 256x96",
        dims="bmk,kn->bmn",
    ),
    _product(
        "11_4D_tensor_matrix_multiplication",
        "8x256x512x256, 256x768",
        "2x3x64x256, 256x96",
        ref.TensorMatmul,
        "bhmk,kn->bhmn",
    ),
    _entry(
        "12_Matmul_with_diagonal_matrices_",
        ref.DiagonalMatmul,
        "m,mn->mn",
        "4096, 4096x4096",
        "257, 257x383",
        partial(ElementwiseOp, "mul"),
        arguments=lambda _, a, b: (b, a[:, None]),
    ),
    _product("13_Matmul_for_symmetric_matrices", *_SQUARES, structure=_SYMMETRIC),
    _product(
        "14_Matmul_for_upper_triangular_matrices",
        *_SQUARES,
        ref.UpperMatmul,
        op=partial(MatmulOp, "upper"),
        structure=_UPPER,
        cut="",
    ),
    _product(
        "15_Matmul_for_lower_triangular_matrices",
        *_SQUARES,
        ref.LowerMatmul,
        op=partial(MatmulOp, "lower"),
        structure=_LOWER,
        cut="",
    ),
    _product(
        "16_Matmul_with_transposed_A",
        "8192x2048, 8192x4096",
        "1024x128, 1024x256",
        ref.TransposedA,
        "km,kn->mn",
        arguments=lambda _, a, b: (a.T, b),
    ),
    _product(
        "17_Matmul_with_transposed_B",
        "2048x8192, 4096x8192",
        "128x1024, 256x1024",
        ref.TransposedB,
        "mk,nk->mn",
        arguments=lambda _, a, b: (a, b.T),
    ),
    _product(
        "18_Matmul_with_transposed_both",
        "8192x2048, 4096x8192",
        "1024x128, 256x1024",
        ref.TransposedBoth,
        "km,nk->mn",
        arguments=lambda _, a, b: (a.T, b.T),
    ),
    _activation("19_ReLU", ref.Relu, "relu"),
    _activation("20_LeakyReLU", ref.LeakyRelu, "leaky_relu"),
    _activation("21_Sigmoid", ref.Sigmoid, "sigmoid"),
    _activation("22_Tanh", ref.Tanh, "tanh"),
    _on_rows("23_Softmax", ref.Softmax, _WIDE_ROWS, partial(SoftmaxOp, 1)),
    _on_rows("24_LogSoftmax", ref.LogSoftmax, _WIDE_ROWS, partial(SoftmaxOp, 1, log=True)),
    _activation("25_Swish", ref.Swish, "silu"),
    _activation("26_GELU_", ref.Gelu, "gelu"),
    _activation("27_SELU_", ref.Selu, "selu"),
    _activation("28_HardSigmoid", ref.HardSigmoid, "hardsigmoid"),
    _activation("29_Softplus", ref.Softplus, "softplus"),
    _activation("30_Softsign", ref.Softsign, "softsign"),
    _activation(
        "31_ELU", ref.Elu, "elu", init=lambda _: (1.0,), arguments=lambda m, x: (x, m.alpha)
    ),
    _activation("32_HardTanh", ref.HardTanh, "hardtanh"),
    _on_images(
        "33_BatchNorm",
        ref.BatchNorm,
        lambda _: BatchNormOp(),
        shapes=("64x64x512x512", _IMAGES[1]),
        arguments=lambda m, x: (x, m.bn.weight, m.bn.bias, m.bn.running_mean, m.bn.running_var),
        cut="c",
    ),
    _on_images("34_InstanceNorm", ref.InstanceNorm, lambda _: InstanceNormOp()),
    _on_images(
        "35_GroupNorm_",
        ref.GroupNorm,
        lambda _, groups: GroupNormOp(groups),
        init=lambda shape: (shape[1], 8),
        arguments=lambda m, x: (x, m.gn.weight, m.gn.bias),
    ),
    _on_images("36_RMSNorm_", ref.RmsNorm, lambda _: NormalizeOp("rms", 1, eps=1e-5)),
    _on_images(
        "37_FrobeniusNorm_",
        ref.FrobeniusNorm,
        partial(NormalizeOp, "l2"),
        init=lambda _: (),
        exact=_exact_frobenius,
    ),
    _on_rows("38_L1Norm_", ref.L1Norm, _ODD_ROWS, partial(NormalizeOp, "mean_abs", 1)),
    _on_rows("39_L2Norm_", ref.L2Norm, _ODD_ROWS, partial(NormalizeOp, "l2", 1)),
    _on_images(
        "40_LayerNorm",
        ref.LayerNorm,
        LayerNormOp,
        init=lambda shape: (shape[1:],),
        shapes=("16x64x256x256", _IMAGES[1]),
        arguments=lambda m, x: (x, m.ln.weight, m.ln.bias),
    ),
)
