"""Makes rows on the GPU from a few numbers, bit for bit as NumPy makes them on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._loop import PRELUDE

_LISTED, _RANDOM, _SOBOL = range(3)
_PCG64_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


class Formula(NamedTuple):
    """One column. Row `i` has number `i // stride % period` of its sequence.

    The numbers of a random or Sobol sequence are spread over `span`, from `low`.
    """

    kind: int
    stride: int
    period: int
    table: np.ndarray
    low: float = 0.0
    span: float = 0.0

    @classmethod
    def listed(cls, values: np.ndarray, stride: int = 1) -> "Formula":
        return cls(_LISTED, stride, len(values), np.asarray(values, np.float64).view(np.uint64))

    @classmethod
    def random(cls, source: np.random.PCG64, gap: int, period: int) -> "Formula":
        """The next double of `source`, and each one `gap` draws later."""
        increment, first = source.state["state"]["inc"], source.advance(1).state["state"]["state"]
        factor, offset, words = 1, 0, [first]
        for _ in range(gap):
            factor, offset = factor * _PCG64_MULTIPLIER, offset * _PCG64_MULTIPLIER + increment
        for _ in range(period.bit_length()):  # a jump for each bit of a position
            factor, offset = factor % 2**128, offset % 2**128
            words += [factor, offset]
            factor, offset = factor * factor, offset * factor + offset
        table = b"".join(word.to_bytes(16, "little") for word in words)
        return cls(_RANDOM, 1, period, np.frombuffer(table, np.uint64))

    @classmethod
    def sobol(cls, firsts: np.ndarray, directions: np.ndarray, period: int) -> "Formula":
        """Sequences of 32 bits that take turns, from the first point and the directions of each."""
        table = np.concatenate([[len(firsts)], firsts, directions.ravel()]).astype(np.uint64)
        return cls(_SOBOL, 1, period, table)

    def arguments(self) -> list[int]:
        bounds = np.array([self.low, self.span]).view(np.uint64).tolist()
        return [self.kind, self.stride, self.period, *bounds]


class Recipe(NamedTuple):
    """The rows that `formulas` give, from the one numbered `first` on."""

    formulas: Sequence[Formula]
    first: int = 0

    def after(self, rows: int) -> "Recipe":
        return self._replace(first=self.first + rows)


# One thread writes one number, of `size` bytes, and rows are `row_bytes` apart.
FILL = (
    PRELUDE
    + """
declare i64 @llvm.fshr.i64(i64, i64, i64)

define ptx_kernel void @fill(ptr addrspace(1) %column, i64 %row_bytes, i64 %size, i64 %first,
    i64 %count, ptr addrspace(1) %table, i64 %kind, i64 %stride, i64 %period, i64 %low_bits,
    i64 %span_bits) {
entry:
  %row = call i64 @thread_number()
  %exists = icmp ult i64 %row, %count
  br i1 %exists, label %locate, label %exit
locate:
  %number = add i64 %first, %row
  %strides = udiv i64 %number, %stride
  %position = urem i64 %strides, %period
  switch i64 %kind, label %listed [i64 1, label %random  i64 2, label %sobol]
listed:
  %entry_place = getelementptr double, ptr addrspace(1) %table, i64 %position
  %entry_value = load double, ptr addrspace(1) %entry_place
  br label %write
random:
  %seed = load i128, ptr addrspace(1) %table, align 8
  br label %jump
jump:
  %state = phi i128 [%seed, %random], [%later, %jump]
  %left = phi i64 [%position, %random], [%higher, %jump]
  %previous = phi ptr addrspace(1) [%table, %random], [%offset_place, %jump]
  %factor_place = getelementptr i64, ptr addrspace(1) %previous, i64 2
  %offset_place = getelementptr i64, ptr addrspace(1) %previous, i64 4
  %factor = load i128, ptr addrspace(1) %factor_place, align 8
  %offset = load i128, ptr addrspace(1) %offset_place, align 8
  %product = mul i128 %state, %factor
  %jumped = add i128 %product, %offset
  %jumps = trunc i64 %left to i1
  %later = select i1 %jumps, i128 %jumped, i128 %state
  %higher = lshr i64 %left, 1
  %arrived = icmp eq i64 %higher, 0
  br i1 %arrived, label %draw, label %jump
draw:
  %upper = lshr i128 %later, 64
  %high = trunc i128 %upper to i64
  %lower = trunc i128 %later to i64
  %mixed = xor i64 %high, %lower
  %turn = lshr i64 %high, 58
  %word = call i64 @llvm.fshr.i64(i64 %mixed, i64 %mixed, i64 %turn)
  %digits = lshr i64 %word, 11
  %whole = uitofp i64 %digits to double
  %drawn = fmul double %whole, 0x3CA0000000000000
  br label %spread
sobol:
  %sequences = load i64, ptr addrspace(1) %table
  %sequence = urem i64 %position, %sequences
  %index = udiv i64 %position, %sequences
  %doubled = shl i64 %index, 1
  %gray = xor i64 %doubled, %index
  %with_first = or i64 %gray, 1
  %own = add i64 %sequence, 1
  br label %direct
direct:
  %point = phi i64 [0, %sobol], [%moved, %direct]
  %bits = phi i64 [%with_first, %sobol], [%further, %direct]
  %cell = phi i64 [%own, %sobol], [%next_cell, %direct]
  %direction_place = getelementptr i64, ptr addrspace(1) %table, i64 %cell
  %direction = load i64, ptr addrspace(1) %direction_place
  %counts = trunc i64 %bits to i1
  %change = select i1 %counts, i64 %direction, i64 0
  %moved = xor i64 %point, %change
  %further = lshr i64 %bits, 1
  %next_cell = add i64 %cell, %sequences
  %complete = icmp eq i64 %further, 0
  br i1 %complete, label %centre, label %direct
centre:
  %corner = uitofp i64 %moved to double
  %middle = fadd double %corner, 0.5
  %placed = fmul double %middle, 0x3DF0000000000000
  br label %spread
spread:
  %share = phi double [%drawn, %draw], [%placed, %centre]
  %low = bitcast i64 %low_bits to double
  %span = bitcast i64 %span_bits to double
  %above = fmul double %span, %share
  %sample = fadd double %low, %above
  br label %write
write:
  %value = phi double [%entry_value, %listed], [%sample, %spread]
  %bytes = mul i64 %row, %row_bytes
  %place = getelementptr i8, ptr addrspace(1) %column, i64 %bytes
  %is_single = icmp eq i64 %size, 4
  br i1 %is_single, label %single, label %full
single:
  %rounded = fptrunc double %value to float
  store float %rounded, ptr addrspace(1) %place
  br label %exit
full:
  store double %value, ptr addrspace(1) %place
  br label %exit
exit:
  ret void
}
"""
)
