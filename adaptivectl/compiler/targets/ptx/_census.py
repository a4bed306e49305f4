"""Counts rows by a label among their results, on the host or on the GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._loop import PRELUDE


class Census(NamedTuple):
    """Rows come in groups of `period`, within which they are dealt to `strands` in turn.

    `label` picks from the results a byte that is below `kinds`.
    """

    kinds: int
    period: int
    strands: int
    label: Callable[[Any], Any] = lambda results: results

    def shape(self, first: int, last: int) -> tuple[int, int, int]:
        """That of the counts of these rows: the groups that they touch, kinds and strands."""
        return (last - 1) // self.period - first // self.period + 1, self.kinds, self.strands

    def of(self, labels: np.ndarray, first: int) -> np.ndarray:
        """The counts of the rows from `first` on."""
        shape = self.shape(first, first + len(labels))
        group, place = np.divmod(first % self.period + np.arange(len(labels)), self.period)
        cells = (group * self.kinds + labels) * self.strands + place % self.strands
        return np.bincount(cells, minlength=np.prod(shape)).reshape(shape)


# `Census.of`, with one thread to a row. The first count is of the rows with a flag.
COUNT = (
    PRELUDE
    + """
define ptx_kernel void @count(ptr addrspace(1) %counts, ptr addrspace(1) %labels,
    ptr addrspace(1) %flags, i64 %first, i64 %count, i64 %kinds, i64 %period, i64 %strands) {
entry:
  %row = call i64 @thread_number()
  %exists = icmp ult i64 %row, %count
  br i1 %exists, label %add, label %exit
add:
  %label_place = getelementptr i8, ptr addrspace(1) %labels, i64 %row
  %flag_place = getelementptr i8, ptr addrspace(1) %flags, i64 %row
  %byte = load i8, ptr addrspace(1) %label_place
  %flag = load i8, ptr addrspace(1) %flag_place
  %label = zext i8 %byte to i64
  %number = add i64 %first, %row
  %group = udiv i64 %number, %period
  %position = urem i64 %number, %period
  %strand = urem i64 %position, %strands
  %before = mul i64 %group, %kinds
  %kind = add i64 %before, %label
  %line = mul i64 %kind, %strands
  %cell = add i64 %line, %strand
  %later = add i64 %cell, 1
  %flagged = icmp ne i8 %flag, 0
  %chosen = select i1 %flagged, i64 0, i64 %later
  %place = getelementptr i32, ptr addrspace(1) %counts, i64 %chosen
  %old = atomicrmw add ptr addrspace(1) %place, i32 1 syncscope("device") monotonic
  br label %exit
exit:
  ret void
}
"""
)
