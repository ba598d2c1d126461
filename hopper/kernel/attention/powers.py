"""Scales that are powers of two, worked out on a positive normal fp32's bits."""

from cutlass import Float32, Int32

_MANTISSA, _EXPONENT, _ONE = 0x007FFFFF, 0x7F800000, 0x3F800000


def significand(x: Float32) -> Float32:
    """x times the power of two that brings it into [1, 2)."""
    return (x.bitcast(Int32) & _MANTISSA | _ONE).bitcast(Float32)


def power_at_least(x: Float32, base: Float32 | None = None) -> Float32:
    """The least power of two that reaches x, when multiplied by a `base` in [1, 2) if any."""
    bits = x.bitcast(Int32) + _MANTISSA
    if base is not None:
        bits -= base.bitcast(Int32) & _MANTISSA
    return (bits & _EXPONENT).bitcast(Float32)


def inverse_power(power: Float32) -> Float32:
    return (2 * _ONE - power.bitcast(Int32)).bitcast(Float32)
