"""Exact answers for the few arguments that `_elementary.py` cannot reduce, as scalar LLVM IR.

They use integers alone, since a GPU has no C library and may be slow in float64.
"""

import functools
from string import Template
from typing import Any

import numpy as np

_WINDOW, _TOP_EXPONENT, _WORDS = 192, 1024, 21

# The angle within a quarter turn of zero whose sine is that of x plus some quarter turns. Only a
# window of the bits of 1 / (2 pi) matters: higher ones give whole turns, and lower ones nothing.
_FAR_ANGLE = Template("""
@turns.$real = internal constant [$words x i64] [$turns]

define internal $real @far_angle.$real($real %x, $real %quarters) noinline {
  %raw = bitcast $real %x to $bits
  %magnitude = and $bits %raw, $all_but_sign
  %exponent = lshr $bits %magnitude, $mantissa
  %fraction = and $bits %raw, $below_one
  %digits = or $bits %fraction, $one
  %shift = sub $bits $last_shift, %exponent
  %word = lshr $bits %shift, 6
  %place = getelementptr i64, ptr @turns.$real, $bits %word
  %words = load i256, ptr %place, align 8
  %within = and $bits %shift, 63
  %wide_within = zext $bits %within to i256
  %shifted = lshr i256 %words, %wide_within
  %window = trunc i256 %shifted to i192
  %wide_digits = zext $bits %digits to i192
  %forward = mul i192 %window, %wide_digits
  %backward = sub i192 0, %forward
  %negative = icmp slt $bits %raw, 0
  %turn = select i1 %negative, i192 %backward, i192 %forward
  %more = fptoui $real %quarters to i32
  %wide_more = zext i32 %more to i192
  %offset = shl i192 %wide_more, 190
  %phase = add i192 %turn, %offset
  %half_turn = shl i192 %phase, 1
  %reflected = sub i192 0, %half_turn
  %past_a_quarter = icmp slt i192 %half_turn, 0
  %size = select i1 %past_a_quarter, i192 %reflected, i192 %half_turn
  %top = lshr i192 %size, 128
  %middle = lshr i192 %size, 64
  %high_bits = trunc i192 %top to i64
  %low_bits = trunc i192 %middle to i64
  %high = uitofp i64 %high_bits to $real
  %low = uitofp i64 %low_bits to $real
  %small = fmul $real %low, $word_share
  %share = fadd $real %high, %small
  %angle = fmul $real %share, $radians
  %opposite = fneg $real %angle
  %lower_half = icmp slt i192 %phase, 0
  %signed = select i1 %lower_half, $real %opposite, $real %angle
  %zero_or_nan = fsub $real %x, %x
  %answer = fadd $real %signed, %zero_or_nan
  ret $real %answer
}
""")

# The remainder of a positive number by a far smaller one, by long division.
_LONG_REMAINDER = Template("""
define internal $real @long_remainder.$real($real %x, $real %y) noinline {
entry:
  %x_bits = bitcast $real %x to $bits
  %y_bits = bitcast $real %y to $bits
  %x_exponent = lshr $bits %x_bits, $mantissa
  %y_exponent = lshr $bits %y_bits, $mantissa
  %x_fraction = and $bits %x_bits, $below_one
  %y_fraction = and $bits %y_bits, $below_one
  %dividend = or $bits %x_fraction, $one
  %divisor = or $bits %y_fraction, $one
  %gap = sub $bits %x_exponent, %y_exponent
  br label %loop
loop:
  %left = phi $bits [%gap, %entry], [%fewer, %loop]
  %rest = phi $bits [%dividend, %entry], [%smaller, %loop]
  %more = icmp sgt $bits %left, $room
  %shift = select i1 %more, $bits $room, $bits %left
  %raised = shl $bits %rest, %shift
  %smaller = urem $bits %raised, %divisor
  %fewer = sub $bits %left, %shift
  br i1 %more, label %loop, label %exit
exit:
  %whole = uitofp $bits %smaller to $real
  %share = fmul $real %whole, $epsilon
  %power_bits = shl $bits %y_exponent, $mantissa
  %power = bitcast $bits %power_bits to $real
  %answer = fmul $real %share, %power
  ret $real %answer
}
""")


def float_literal(value: Any) -> str:
    return f"0x{int(np.float64(value).view(np.uint64)):016X}"


def _turns_in_a_radian() -> int:
    """In fixed point. pi / 2 is the sum of k! / (2k + 1)!!."""
    unit = 1 << (_TOP_EXPONENT + _WINDOW + 64)
    term, half_pi, k = unit, 0, 0
    while term:
        half_pi, k = half_pi + term, k + 1
        term = term * k // (2 * k + 1)
    return (unit << (_TOP_EXPONENT + _WINDOW)) // (4 * half_pi)


@functools.cache
def definition(name: str, dtype: Any) -> str:
    """That of `@name.double` or `@name.float`, which takes two numbers."""
    limits, turns = np.finfo(dtype), _turns_in_a_radian()
    return {"far_angle": _FAR_ANGLE, "long_remainder": _LONG_REMAINDER}[name].substitute(
        real="double" if limits.bits == 64 else "float",
        bits=f"i{limits.bits}",
        mantissa=limits.nmant,
        one=2**limits.nmant,
        below_one=2**limits.nmant - 1,
        all_but_sign=2 ** (limits.bits - 1) - 1,
        room=limits.nexp,
        epsilon=float_literal(limits.eps),
        last_shift=_TOP_EXPONENT + limits.maxexp - 1 + limits.nmant,
        words=_WORDS,
        turns=", ".join(f"i64 {turns >> 64 * k & 2**64 - 1}" for k in range(_WORDS)),
        word_share=float_literal(2.0**-64),
        radians=float_literal(dtype.type(np.pi * 2.0**-64)),
    )
