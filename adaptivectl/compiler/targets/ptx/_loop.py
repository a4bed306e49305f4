"""The loop in which threads persist, and each takes the next row when its own is done.

A thread's state is in cells that outlive the launch, so a launch can end after a set time and the
next go on from there. Each cell of a block's threads is contiguous.
"""

from string import Template

BLOCK_THREADS = 64

PRELUDE = f"""
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i64 @llvm.nvvm.read.ptx.sreg.clock64()
declare i32 @llvm.nvvm.vote.ballot.sync(i32, i1)
declare i32 @llvm.ctpop.i32(i32)

define internal i64 @thread_number() {{
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %before = mul i32 %block, {BLOCK_THREADS}
  %number = add i32 %before, %thread
  %wide = zext i32 %number to i64
  ret i64 %wide
}}
"""

# A thread's status is 0 with no row, 1 at work, 2 with a result to write, and 3 with none to come.
# A warp runs `result` and `start` in the same time for one thread as for all 32, so its threads
# wait for one another until they have lost `patience` steps between them.
KERNEL = Template("""
define ptx_kernel void @run($global %cells, $global noalias %shared, $global noalias %rows,
    $global noalias %out, $global %counters, i64 %count, i64 %capacity, i64 %patience,
    i64 %cycles, i64 %resuming$arguments) #0 {
entry:
  %status = alloca i32
  %row = alloca i32
  %lost = alloca i32
  %began = call i64 @llvm.nvvm.read.ptx.sreg.clock64()
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %own = getelementptr inbounds [$cell_count x [$threads x $cell]], $global %cells,
    i32 %block, i32 0, i32 %thread
  %own_row = getelementptr inbounds [$threads x $cell], $global %own, i32 1
  %most_lost = trunc i64 %patience to i32
  store i32 0, ptr %status
  store i32 0, ptr %row
  store i32 0, ptr %lost
  %fresh = icmp eq i64 %resuming, 0
  br i1 %fresh, label %survey, label %resume
resume:
  %old_status = load i32, $global %own
  %old_row = load i32, $global %own_row
  store i32 %old_status, ptr %status
  store i32 %old_row, ptr %row
  br label %survey
survey:
  %now = load i32, ptr %status
  %working = icmp eq i32 %now, 1
  %odd = and i32 %now, 1
  %waiting = icmp eq i32 %odd, 0
  %workers = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %working)
  %waiters = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %waiting)
  %idle = call i32 @llvm.ctpop.i32(i32 %waiters)
  %lost_before = load i32, ptr %lost
  %lost_now = add i32 %lost_before, %idle
  store i32 %lost_now, ptr %lost
  %impatient = icmp ugt i32 %lost_now, %most_lost
  %all_idle = icmp eq i32 %workers, 0
  %due = or i1 %impatient, %all_idle
  br i1 %due, label %serve, label %gather
serve:
  store i32 0, ptr %lost
  %over = icmp eq i32 %waiters, 0
  br i1 %over, label %exit, label %sort
sort:
  br i1 %waiting, label %served, label %gather
served:
  %has_result = icmp eq i32 %now, 2
  br i1 %has_result, label %result, label %take
result:
  %short_row = load i32, ptr %row
  %finished_row = zext i32 %short_row to i64
$result
  %finished = getelementptr i64, $global %counters, i64 1
  %earlier = atomicrmw add $global %finished, i64 1 syncscope("device") monotonic
  br label %take
take:
  store i32 3, ptr %status
  %taken = atomicrmw add $global %counters, i64 1 syncscope("device") monotonic
  %exists = icmp ult i64 %taken, %count
  br i1 %exists, label %start, label %gather
start:
  %short_taken = trunc i64 %taken to i32
  store i32 %short_taken, ptr %row
  %numbers = getelementptr inbounds [$row_bytes x i8], $global %rows, i64 %taken
$start
  br label %gather
gather:
  %clock = call i64 @llvm.nvvm.read.ptx.sreg.clock64()
  %spent = sub i64 %clock, %began
  %late = icmp uge i64 %spent, %cycles
  %latecomers = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %late)
  %next = load i32, ptr %status
  %stepping = icmp eq i32 %next, 1
  br i1 %stepping, label %step, label %stepped
step:
$step
  br label %stepped
stepped:
  %in_time = icmp eq i32 %latecomers, 0
  br i1 %in_time, label %survey, label %exit
exit:
  %last_status = load i32, ptr %status
  %last_row = load i32, ptr %row
  store i32 %last_status, $global %own
  store i32 %last_row, $global %own_row
  ret void
}
attributes #0 = { nounwind "denormal-fp-math-f32"="preserve-sign,preserve-sign" }
""")
# The cells before it hold a thread's status and its row's number.
FIRST_FREE_CELL = 2
