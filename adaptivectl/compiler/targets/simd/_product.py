"""A shared matrix times each lane's vector, as loops that keep their sums in registers."""

import itertools
from string import Template

from ...graph._nodes import Routine
from .._instructions import bit_width, scalar_type
from .._shared import SharedCells

# Enough sums to hide an addition's delay, and few enough for sixteen registers.
_SUMS = 10

# A few rows, for all lanes. So that part of the matrix stays in the cache between vectors.
_BLOCK = Template("""
define internal void @$name(ptr %rows, i64 %lanes, ptr noalias %given, ptr noalias %sums) #0 {
entry:
  br label %vector
vector:
  %lane = phi i64 [0, %entry], [%next_lane, %finish]
  br label %term
term:
  %column = phi i64 [0, %vector], [%next_column, %term]
$phis
  %cell = getelementptr $cells, ptr %given, i64 %column, i64 %lane
  %loaded = load $whole, ptr %cell, align 4
  %narrow = $narrow $whole %loaded to $bits
  %factor = bitcast $bits %narrow to $real
  %entries = getelementptr [$rows x i64], ptr %rows, i64 %column
$terms
  %next_column = add i64 %column, 1
  %more = icmp ult i64 %next_column, $width
  br i1 %more, label %term, label %finish
finish:
$stores
  %next_lane = add i64 %lane, $count
  %again = icmp ult i64 %next_lane, %lanes
  br i1 %again, label %vector, label %exit
exit:
  ret void
}""")
_PHI = "  %sum$k = phi $real [splat ($scalar -0.0), %vector], [%total$k, %term]"
_TERM = """  %place$k = getelementptr i64, ptr %entries, i64 $k
  %entry$k = load $scalar, ptr %place$k
  %one$k = insertelement $real poison, $scalar %entry$k, i32 0
  %all$k = shufflevector $real %one$k, $real poison, <$count x i32> zeroinitializer
  %product$k = fmul contract $real %factor, %all$k
  %total$k = fadd contract $real %sum$k, %product$k"""
_STORE = """  %bits$k = bitcast $real %total$k to $bits
  %wide$k = $widen $bits %bits$k to $whole
  %out$k = getelementptr $cells, ptr %sums, i64 $k, i64 %lane
  store $whole %wide$k, ptr %out$k, align 4"""


def product(
    name: str, routine: Routine, shared: SharedCells, lanes: int, count: int, cell_bytes: int
) -> str:
    """The routine's functions, in which `count` of the `lanes` go at once."""
    dtype, height, width = routine.matrix[0].dtype, len(routine.results), len(routine.parameters)
    fills = dtype.itemsize == cell_bytes
    words = {
        "scalar": scalar_type(dtype),
        "real": f"<{count} x {scalar_type(dtype)}>",
        "bits": f"<{count} x i{bit_width(dtype)}>",
        "whole": f"<{count} x i{8 * cell_bytes}>",
        "cells": f"[{lanes} x i{8 * cell_bytes}]",
        "narrow": "bitcast" if fills else "trunc",
        "widen": "bitcast" if fills else "zext",
        "count": count,
        "width": width,
    }

    def block(rows: int) -> str:
        parts = {
            key: "\n".join(Template(text).substitute(words, k=k) for k in range(rows))
            for key, text in {"phis": _PHI, "terms": _TERM, "stores": _STORE}.items()
        }
        return _BLOCK.substitute(words | parts, name=f"{name}.{rows}", rows=rows)

    blocks = -(-height // _SUMS)
    edges = [height * k // blocks for k in range(blocks + 1)]
    sizes = {top: bottom - top for top, bottom in itertools.pairwise(edges)}
    columns = (
        routine.matrix[top * width + column : (top + rows) * width : width]
        for top, rows in sizes.items()
        for column in range(width)
    )
    first = shared.table(tuple(itertools.chain(*columns)))  # in the order in which it is read
    calls = "\n".join(
        f"%rows{top} = getelementptr i64, ptr %shared, i64 {first + top * width}\n"
        f"%sums{top} = getelementptr {words['cells']}, ptr %results, i64 {top}\n"
        f"call void @{name}.{rows}(ptr %rows{top}, i64 %lanes, ptr %parameters, ptr %sums{top})"
        for top, rows in sizes.items()
    )
    head = f"define void @{name}(ptr %shared, ptr, ptr, i64 %lanes, ptr %parameters, ptr %results)"
    return "\n".join([*map(block, sorted(set(sizes.values()))), head, "#0 {", calls, "ret void\n}"])
