"""The loop around a kernel's functions, in LLVM IR. It keeps every lane busy.

There are three blocks. `start` fills the fresh one, a vector of rows at a time. `step` advances
the live one until some lane is done. That lane moves to the spent block, which goes through
`result` when full, and takes the next fresh lane. So only moving a lane is scalar work.
Once the rows run out, the lanes still at work move down, and fewer vectors are stepped.

In a block, cell 0 holds the row's number plus one (zero for an empty lane), and cell 1 whether
it is done. The row's own values come next. Results are written from cell `results_at` on.
The live lanes' ring buffers are the first `ring_cells` of scratch.

`run` returns early once it has used up `steps_left`, and another call goes on from there. The
cell after that one is its count of fresh lanes.
"""

from string import Template

from ...graph._nodes import Unsupported

MOST_LANES = 63
ROW_CELL, DONE_CELL, FIRST_FREE_CELL = 0, 1, 2
# The counters that threads share, one cache line apart. That of rows taken comes first.
FINISHED, STOP, COUNTERS = 8, 16, 24

_DRIVER = Template("""
declare i64 @llvm.cttz.i64(i64, i1)
$declarations

define internal void @copy(ptr %to, i64 %to_stride, ptr %from, i64 %from_stride, i64 %count) {
entry:
  %none = icmp eq i64 %count, 0
  br i1 %none, label %exit, label %loop
loop:
  %left = phi i64 [%count, %entry], [%less, %loop]
  %source = phi ptr [%from, %entry], [%next_source, %loop]
  %target = phi ptr [%to, %entry], [%next_target, %loop]
  %value = load $cell, ptr %source
  store $cell %value, ptr %target
  %next_source = getelementptr $cell, ptr %source, i64 %from_stride
  %next_target = getelementptr $cell, ptr %target, i64 %to_stride
  %less = sub i64 %left, 1
  %more = icmp ne i64 %less, 0
  br i1 %more, label %loop, label %exit
exit:
  ret void
}

; Starts the next rows in the fresh block, and returns how many there were.
define internal i64 @take(ptr %shared, ptr %fresh, ptr %scratch, ptr %rows, i64 %count,
                          ptr %counters, i64 %quota) {
entry:
  %first = atomicrmw add ptr %counters, i64 %quota monotonic
  %left = sub i64 %count, %first
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %loop, label %exit
loop:
  %lane = phi i64 [0, %entry], [%next, %loop]
  %next = add i64 %lane, 1
  %row = add i64 %first, %lane
  %number = add i64 %first, %next
  %place = getelementptr $cell, ptr %fresh, i64 %lane
  %short = trunc i64 %number to i32
  store $cell 0, ptr %place
  store i32 %short, ptr %place
  %to = getelementptr [$width x $cell], ptr %place, i64 $first_free
  %from = getelementptr [$columns x $cell], ptr %rows, i64 %row
  call void @copy(ptr %to, i64 $width, ptr %from, i64 1, i64 $columns)
  %room = icmp slt i64 %next, %quota
  %remain = icmp slt i64 %next, %left
  %more = and i1 %room, %remain
  br i1 %more, label %loop, label %begin
begin:
  call void @start(ptr %shared, ptr %fresh, ptr %scratch, i64 %next)
  br label %exit
exit:
  %taken = phi i64 [0, %entry], [%next, %begin]
  ret i64 %taken
}

; Writes the results of the first lanes of the spent block.
define internal void @flush(ptr %shared, ptr %spent, ptr %scratch, ptr %out, i64 %lanes,
                            ptr %counters) {
entry:
  %none = icmp eq i64 %lanes, 0
  br i1 %none, label %exit, label %begin
begin:
  call void @result(ptr %shared, ptr %spent, ptr %scratch, i64 %lanes)
  %finished = getelementptr i64, ptr %counters, i64 $finished
  %before = atomicrmw add ptr %finished, i64 %lanes monotonic
  br label %loop
loop:
  %lane = phi i64 [0, %begin], [%next, %loop]
  %place = getelementptr $cell, ptr %spent, i64 %lane
  %short = load i32, ptr %place
  %number = zext i32 %short to i64
  %row = sub i64 %number, 1
  %to = getelementptr [$results x $cell], ptr %out, i64 %row
  %from = getelementptr [$width x $cell], ptr %place, i64 $results_at
  call void @copy(ptr %to, i64 1, ptr %from, i64 $width, i64 $results)
  %next = add i64 %lane, 1
  %more = icmp slt i64 %next, %lanes
  br i1 %more, label %loop, label %exit
exit:
  ret void
}

define void @begin(ptr %shared) #0 {
entry:
$flush
  call void @prepare(ptr %shared, ptr null, ptr null, i64 0)
$restore
  ret void
}

define void @run(ptr %shared, ptr %live, ptr %rows, ptr %out, i64 %count, ptr %counters,
                 i64 %quota, ptr %steps_left) #0 {
entry:
$flush
  %fresh = getelementptr [$block x $cell], ptr %live, i64 1
  %spent = getelementptr [$block x $cell], ptr %live, i64 2
  %scratch = getelementptr [$block x $cell], ptr %live, i64 3
  %stop = getelementptr i64, ptr %counters, i64 $stop
  %fresh_count = getelementptr i64, ptr %steps_left, i64 1
  %spent_count = alloca i64
  store i64 0, ptr %spent_count
  br label %survey
survey:
  ; A bit for each lane that needs attention: one that is done, or was not in use.
  %wanting = phi i64 [-1, %entry], [%done_or_idle, %stepped]
  br label %seek
seek:
  %from_lane = phi i64 [0, %survey], [%next_lane, %advance]
  %busy_before = phi i64 [0, %survey], [%now_busy, %advance]
  %ahead = lshr i64 %wanting, %from_lane
  %sound = call i64 @llvm.cttz.i64(i64 %ahead, i1 1)
  %no_gap = icmp eq i64 %busy_before, %from_lane
  %skipped = select i1 %no_gap, i64 %sound, i64 0
  %lane = add i64 %from_lane, %skipped
  %busy = add i64 %busy_before, %skipped
  %more_lanes = icmp slt i64 %lane, %quota
  br i1 %more_lanes, label %inspect, label %surveyed
inspect:
  %place = getelementptr $cell, ptr %live, i64 %lane
  %number = load $cell, ptr %place
  %empty = icmp eq $cell %number, 0
  br i1 %empty, label %restock, label %occupied
occupied:
  %done_place = getelementptr $cell, ptr %place, i64 $width
  %done_cell = load $cell, ptr %done_place
  %done = icmp ne $cell %done_cell, 0
  br i1 %done, label %retire, label %keep
keep:
  %one_more = add i64 %busy, 1
  %in_place = icmp eq i64 %busy, %lane
  br i1 %in_place, label %advance, label %move_down
move_down:
  %gap = getelementptr $cell, ptr %live, i64 %busy
  call void @copy(ptr %gap, i64 $width, ptr %place, i64 $width, i64 $results_at)
  %gap_rings = getelementptr $cell, ptr %scratch, i64 %busy
  %own_rings = getelementptr $cell, ptr %scratch, i64 %lane
  call void @copy(ptr %gap_rings, i64 $width, ptr %own_rings, i64 $width, i64 $ring_cells)
  store $cell 0, ptr %place
  br label %advance
retire:
  %slot = load i64, ptr %spent_count
  %spent_place = getelementptr $cell, ptr %spent, i64 %slot
  call void @copy(ptr %spent_place, i64 $width, ptr %place, i64 $width, i64 $results_at)
  store $cell 0, ptr %place
  store $cell 0, ptr %done_place
  %slots = add i64 %slot, 1
  store i64 %slots, ptr %spent_count
  %full = icmp eq i64 %slots, $width
  br i1 %full, label %write, label %restock
write:
  call void @flush(ptr %shared, ptr %spent, ptr %scratch, ptr %out, i64 $width, ptr %counters)
  store i64 0, ptr %spent_count
  br label %restock
restock:
  %stock = load i64, ptr %fresh_count
  %in_stock = icmp ne i64 %stock, 0
  br i1 %in_stock, label %fill, label %order
order:
  %taken = call i64 @take(ptr %shared, ptr %fresh, ptr %scratch, ptr %rows, i64 %count,
                          ptr %counters, i64 %quota)
  %delivered = icmp ne i64 %taken, 0
  br i1 %delivered, label %fill, label %advance
fill:
  %available = phi i64 [%stock, %restock], [%taken, %order]
  %last = sub i64 %available, 1
  store i64 %last, ptr %fresh_count
  %fresh_place = getelementptr $cell, ptr %fresh, i64 %last
  call void @copy(ptr %place, i64 $width, ptr %fresh_place, i64 $width, i64 $results_at)
  br label %inspect
advance:
  %now_busy = phi i64 [%one_more, %keep], [%one_more, %move_down], [%busy, %order]
  %next_lane = add i64 %lane, 1
  br label %seek
surveyed:
  %any_busy = icmp ne i64 %busy, 0
  br i1 %any_busy, label %check, label %exit
check:
  %stop_cell = load atomic i64, ptr %stop monotonic, align 8
  %stopped = icmp ne i64 %stop_cell, 0
  %allowed = load i64, ptr %steps_left
  %out_of_steps = icmp eq i64 %allowed, 0
  %leave = or i1 %stopped, %out_of_steps
  br i1 %leave, label %exit, label %iterate
iterate:
  %fewer = sub i64 %allowed, 1
  store i64 %fewer, ptr %steps_left
  call void @step(ptr %shared, ptr %live, ptr %scratch, i64 %busy)
  %done_row = getelementptr $cell, ptr %live, i64 $width
  %done_cells = load <$width x $cell>, ptr %done_row, align 4
  %done_lanes = trunc <$width x $cell> %done_cells to <$width x i1>
  %done_bits = bitcast <$width x i1> %done_lanes to i$width
  %any_done = icmp ne i$width %done_bits, 0
  br i1 %any_done, label %stepped, label %check
stepped:
  %done_mask = zext i$width %done_bits to i64
  %idle = shl i64 -1, %busy
  %done_or_idle = or i64 %done_mask, %idle
  br label %survey
exit:
  %rest = load i64, ptr %spent_count
  call void @flush(ptr %shared, ptr %spent, ptr %scratch, ptr %out, i64 %rest, ptr %counters)
$restore
  ret void
}
""")


# XLA has the processor take subnormal numbers for zero, so native code does too while it runs.
_X86_MODE = {
    "declarations": """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)""",
    "flush": """
  %callers_mode = alloca i32
  %own_mode = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %callers_mode)
  %mode = load i32, ptr %callers_mode
  %flushing = or i32 %mode, u0x8040
  store i32 %flushing, ptr %own_mode
  call void @llvm.x86.sse.ldmxcsr(ptr %own_mode)""",
    "restore": "  call void @llvm.x86.sse.ldmxcsr(ptr %callers_mode)",
}
_ARM_MODE = {
    "declarations": """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)""",
    "flush": """
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %mode, u0x1000000
  call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
    "restore": "  call void @llvm.aarch64.set.fpcr(i64 %mode)",
}
_MODES = {"x86_64": _X86_MODE, "aarch64": _ARM_MODE, "arm64": _ARM_MODE}


def mode_switches(triple: str) -> dict[str, str]:
    processor = triple.partition("-")[0]
    if processor not in _MODES:
        raise Unsupported(f"any model on a {processor} processor")
    return _MODES[processor]


def driver(
    triple: str,
    *,
    cell: str,
    width: int,
    columns: int,
    results_at: int,
    results: int,
    ring_cells: int,
) -> str:
    return _DRIVER.substitute(
        mode_switches(triple),
        cell=cell,
        width=width,
        columns=columns,
        results_at=results_at,
        results=results,
        ring_cells=ring_cells,
        block=(results_at + results) * width,
        first_free=FIRST_FREE_CELL,
        finished=FINISHED,
        stop=STOP,
    )
