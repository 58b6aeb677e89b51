; Runs the threads of a block in turn, each on a stack of its own. A thread runs until it must meet its warp or
; its block, and then hands over to the next. A warp runs up to a barrier before the next warp starts.
;
; The files of this folder are one module. A name after a dollar sign is the address of that field of `State`.

; Makes `resume` return.
define internal void @pause() alwaysinline {
  %thread = load i64, ptr $thread
  %from = getelementptr ptr, ptr $stacks, i64 %thread
  call void @switch(ptr %from, ptr $host_stack)
  ret void
}

; Runs the launch until it ends or fails, or its log is full.
define void @resume() {
  %thread = load i64, ptr $thread
  %to = getelementptr ptr, ptr $stacks, i64 %thread
  call void @switch(ptr $host_stack, ptr %to)
  ret void
}

define internal void @fail(i64 %error, i64 %detail, i64 %other_detail) cold noinline {
  store i64 %error, ptr $error
  store i64 %detail, ptr $detail
  store i64 %other_detail, ptr $other_detail
  call void @pause()
  unreachable
}

define internal i64 @add_to(ptr %counter, i64 %amount) alwaysinline {
  %old = load i64, ptr %counter
  %new = add i64 %old, %amount
  store i64 %new, ptr %counter
  ret i64 %new
}

define internal i64 @lane() alwaysinline {
  %thread = load i64, ptr $thread
  %lane = and i64 %thread, 31
  ret i64 %lane
}

define internal i32 @register(ptr %field) alwaysinline {
  %value = load i64, ptr %field
  %narrow = trunc i64 %value to i32
  ret i32 %narrow
}

define i32 @gpu.nvvm.read.ptx.sreg.tid.x() {
  %value = call i32 @register(ptr $thread)
  ret i32 %value
}

define i32 @gpu.nvvm.read.ptx.sreg.ntid.x() {
  %value = call i32 @register(ptr $threads)
  ret i32 %value
}

define i32 @gpu.nvvm.read.ptx.sreg.ctaid.x() {
  %value = call i32 @register(ptr $block)
  ret i32 %value
}

define i32 @gpu.nvvm.read.ptx.sreg.nctaid.x() {
  %value = call i32 @register(ptr $blocks)
  ret i32 %value
}

define ptr @gpu.parameters() {
  %parameters = load ptr, ptr $parameters
  ret ptr %parameters
}

; Says which of its instructions the kernel runs next.
define void @gpu.at(i64 %site) {
  store i64 %site, ptr $site
  ret void
}

define internal void @hand_over(i64 %next) alwaysinline {
  %thread = load i64, ptr $thread
  %from = getelementptr ptr, ptr $stacks, i64 %thread
  %to = getelementptr ptr, ptr $stacks, i64 %next
  store i64 %next, ptr $thread
  call void @switch(ptr %from, ptr %to)
  ret void
}

; All must stop where the first did: at a barrier (> 0), a warp-wide instruction (< 0) or the end (0).
define internal void @agree(i1 %is_first, ptr %meeting_place, i64 %place) alwaysinline {
  %earlier = load i64, ptr %meeting_place
  %expected = select i1 %is_first, i64 %place, i64 %earlier
  store i64 %expected, ptr %meeting_place
  %is_same = icmp eq i64 %place, %expected
  br i1 %is_same, label %done, label %diverged
diverged:
  call void @fail(i64 $DIVERGENCE, i64 %place, i64 %expected)
  unreachable
done:
  ret void
}

; Whether this thread is the last of its warp to arrive.
define internal i1 @arrive(i64 %place) alwaysinline {
  %lane = call i64 @lane()
  %is_first = icmp eq i64 %lane, 0
  call void @agree(i1 %is_first, ptr $warp_place, i64 %place)
  %is_last = icmp eq i64 %lane, 31
  ret i1 %is_last
}

; Returns when the whole warp has come here, and `action` has run once.
define internal void @meet_warp(ptr %action) alwaysinline {
entry:
  %thread = load i64, ptr $thread
  %following = add i64 %thread, 1
  %site = load i64, ptr $site
  %place = sub i64 0, %site
  %is_last = call i1 @arrive(i64 %place)
  br i1 %is_last, label %together, label %wait
together:
  call void %action()
  call i64 @add_to(ptr $meetings, i64 1)
  %first = and i64 %thread, -32
  br label %wait
wait:
  %next = phi i64 [%following, %entry], [%first, %together]
  call void @hand_over(i64 %next)
  ret void
}

define internal void @meet_block(i64 %place) alwaysinline {
entry:
  %thread = load i64, ptr $thread
  %following = add i64 %thread, 1
  %is_last = call i1 @arrive(i64 %place)
  br i1 %is_last, label %warp_is_here, label %wait
warp_is_here:
  %is_first_warp = icmp ult i64 %thread, 32
  call void @agree(i1 %is_first_warp, ptr $block_place, i64 %place)
  call i64 @add_to(ptr $meetings, i64 1)
  %now = call i64 @add_to(ptr $clock, i64 1)
  store i64 %now, ptr $warp_start
  %threads = load i64, ptr $threads
  %is_last_warp = icmp eq i64 %following, %threads
  br i1 %is_last_warp, label %block_is_here, label %wait
block_is_here:
  store i64 %now, ptr $last_barrier
  %has_ended = icmp eq i64 %place, 0
  br i1 %has_ended, label %next_block, label %wait
next_block:
  %block = call i64 @add_to(ptr $block, i64 1)
  %blocks = load i64, ptr $blocks
  %was_last = icmp eq i64 %block, %blocks
  br i1 %was_last, label %leave, label %wait
wait:
  %next = phi i64 [%following, %entry], [%following, %warp_is_here], [0, %block_is_here], [0, %next_block]
  call void @hand_over(i64 %next)
  ret void
leave:
  call void @pause()
  unreachable
}

define void @gpu.nvvm.barrier() {
  %site = load i64, ptr $site
  call void @meet_block(i64 %site)
  ret void
}

define internal void @tick() {
  call i64 @add_to(ptr $clock, i64 1)
  ret void
}

define void @gpu.nvvm.bar.warp.sync(i32 %members) {
  call void @meet_warp(ptr @tick)
  ret void
}

; Where each stack starts. It runs its thread of one block after another.
define void @run_thread() {
  br label %each
each:
  %thread = load i64, ptr $thread
  %is_first = icmp eq i64 %thread, 0
  br i1 %is_first, label %new_block, label %run
new_block:
  call void @reset_shared()
  br label %run
run:
  call void @forget_copies()
  %kernel = load ptr, ptr $kernel
  call void %kernel()
  call void @meet_block(i64 0)
  br label %each
}
