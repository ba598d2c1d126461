"""The elementwise functions, on one fp32 value.

A 16-bit element leaves time for about 20 instructions, which CUDA's own functions exceed. So with
`rough` they take short forms, whose relative error is under 5e-4: half of fp16's epsilon.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Float32, cute, select_

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
# Minimax fits, from the constant term up. log2 of the normal tail past t, on [0, 5.5]. It goes on
# falling beyond that, so t needs no clamp.
_LOG2_TAIL = (-1.0, -1.1476751, -0.46818189, -0.045238307, 0.0049881571, -0.00024118727)
# log1p(t) / t, on [0, 1].
_LOG1P_RATIO = (1.0, -0.49777429, 0.30922332, -0.16136021, 0.04310459)


def _instruction(name: str) -> Callable[[Float32], Float32]:
    ptx = f"{name}.f32 {{$w0}}, {{$r0}};"
    return lambda x: cute.arch.inline_ptx(ptx, write_only_types=[Float32], read_only_args=[x])


exp2 = _instruction("ex2.approx.ftz")
_rough_tanh = _instruction("tanh.approx")
_tiny_reciprocal = _instruction("rcp.approx")  # Its result may be subnormal.
reciprocal = _instruction("rcp.approx.ftz")


def exp(x: Float32) -> Float32:
    return exp2(x * math.log2(math.e))


def choose(condition: object, yes: Float32, no: Float32) -> Float32:
    return Float32(select_(condition, Float32(yes), Float32(no)))


def _polynomial(coefficients: Sequence[float], t: Float32) -> Float32:
    total = Float32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * t + coefficient
    return total


def _at_least(x: Float32, low: float) -> Float32:
    return cute.arch.fmax(x, Float32(low), nan=True)


def clamp(x: Float32, low: float, high: float) -> Float32:
    return cute.arch.fmin(_at_least(x, low), Float32(high), nan=True)


def _sigmoid(x: Float32) -> Float32:
    return reciprocal(1 + exp2(x * -math.log2(math.e)))


def _gelu(x: Float32, _: Float32, rough: bool) -> Float32:
    if not rough:
        return 0.5 * x * (1 + cute.math.erf(x * math.sqrt(0.5)))
    tail = exp2(_polynomial(_LOG2_TAIL, cute.math.absf(x)))
    return x * choose(x > 0, 1 - tail, tail)


def gelu_tanh(x: Float32) -> Float32:
    """GELU's tanh form. As a sigmoid, its left tail does not cancel."""
    scale = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x * reciprocal(1 + exp2(x * (x * x * (0.044715 * scale) + scale)))


def _elu(x: Float32, alpha: Float32, rough: bool) -> Float32:
    if not rough:
        return choose(x > 0, x, alpha * cute.math.expm1(x))
    # Near 0, exp(x) - 1 cancels.
    expm1 = choose(x > -0.01, x * (0.5 * x + 1), exp(x) - 1)
    return choose(x > 0, x, alpha * expm1)


def _softplus(x: Float32, _: Float32, rough: bool) -> Float32:
    t = exp2(cute.math.absf(x) * -math.log2(math.e))
    return _at_least(x, 0) + (t * _polynomial(_LOG1P_RATIO, t) if rough else cute.math.log1p(t))


class Function(NamedTuple):
    of: Callable[[Float32, Float32, bool], Float32]  # x, the operand, and `rough`
    takes_operand: bool = False
    default: float | None = None


FUNCTIONS = {
    "relu": Function(lambda x, *_: _at_least(x, 0)),
    "leaky_relu": Function(lambda x, slope, _: choose(x > 0, x, x * slope), True, 0.01),
    "sigmoid": Function(lambda x, *_: _sigmoid(x)),
    "tanh": Function(lambda x, _, rough: _rough_tanh(x) if rough else cute.math.tanh(x)),
    "silu": Function(lambda x, *_: x * _sigmoid(x)),
    "gelu": Function(_gelu),
    "selu": Function(lambda x, _, rough: _SELU_SCALE * _elu(x, _SELU_ALPHA, rough)),
    "hardsigmoid": Function(lambda x, *_: clamp(x + 3, 0, 6) * (1 / 6)),
    "softplus": Function(_softplus),
    "softsign": Function(lambda x, *_: x * _tiny_reciprocal(1 + cute.math.absf(x))),
    "elu": Function(_elu, True, 1.0),
    "hardtanh": Function(lambda x, *_: clamp(x, -1, 1)),
    "mul": Function(lambda x, factor, _: x * factor, True),
}


def require_function(name: object) -> str:
    if not isinstance(name, str) or name not in FUNCTIONS:
        raise ValueError(f"function must be one of {', '.join(FUNCTIONS)}; got {name!r}")
    return name
