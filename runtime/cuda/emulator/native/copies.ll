; cp.async. A copy poisons its target at once, and lands only when its thread waits for its group.

%Copy = type { ptr, ptr, i64, i64, i64, i64 }   ; target, source, target's offset, bytes, bytes to read, group
; A thread's copies are a ring. The counts are of copies started, copies landed and groups committed.
%Queue = type { i64, i64, i64, [$MAX_COPIES x %Copy] }

define internal ptr @queue_field(i64 %field) alwaysinline {
  %thread = load i64, ptr $thread
  %queues = load ptr, ptr $queues
  %queue = getelementptr %Queue, ptr %queues, i64 %thread
  %at = getelementptr i64, ptr %queue, i64 %field
  ret ptr %at
}

define internal ptr @queued(i64 %number) alwaysinline {
  %ring = call ptr @queue_field(i64 3)
  %position = urem i64 %number, $MAX_COPIES
  %at = getelementptr %Copy, ptr %ring, i64 %position
  ret ptr %at
}

define internal void @forget_copies() alwaysinline {
  %counts = call ptr @queue_field(i64 0)
  store [3 x i64] zeroinitializer, ptr %counts
  ret void
}

define internal void @start_copy(ptr addrspace(3) %to, ptr addrspace(1) %from, i64 %bytes,
                                 i32 %size) alwaysinline {
entry:
  %tagged_target = ptrtoint ptr addrspace(3) %to to i64
  %tagged_source = ptrtoint ptr addrspace(1) %from to i64
  %site = load i64, ptr $site
  %target = call ptr @access_shared(i64 %tagged_target, i64 %bytes, i64 %bytes, i1 true, i64 %site)
  call void @llvm.memset(ptr %target, i8 -1, i64 %bytes, i1 false)
  %started_at = call ptr @queue_field(i64 0)
  %landed_at = call ptr @queue_field(i64 1)
  %group_at = call ptr @queue_field(i64 2)
  %started = load i64, ptr %started_at
  %landed = load i64, ptr %landed_at
  %group = load i64, ptr %group_at
  %pending = sub i64 %started, %landed
  %to_read = zext i32 %size to i64
  %is_full = icmp eq i64 %pending, $MAX_COPIES
  %reads_too_much = icmp ugt i64 %to_read, %bytes
  %is_bad = or i1 %is_full, %reads_too_much
  br i1 %is_bad, label %refuse, label %choose
choose:
  %reads = icmp ne i64 %to_read, 0
  br i1 %reads, label %read, label %append
read:
  %found = call ptr @locate_global(i64 %tagged_source, i64 %to_read, i64 %bytes, i1 false)
  br label %append
append:
  %source = phi ptr [%target, %choose], [%found, %read]
  %offset = call i64 @offset_of(i64 %tagged_target)
  %with_target = insertvalue %Copy poison, ptr %target, 0
  %with_source = insertvalue %Copy %with_target, ptr %source, 1
  %with_offset = insertvalue %Copy %with_source, i64 %offset, 2
  %with_bytes = insertvalue %Copy %with_offset, i64 %bytes, 3
  %with_read = insertvalue %Copy %with_bytes, i64 %to_read, 4
  %copy = insertvalue %Copy %with_read, i64 %group, 5
  %at = call ptr @queued(i64 %started)
  store %Copy %copy, ptr %at
  call i64 @add_to(ptr %started_at, i64 1)
  ret void
refuse:
  call void @fail(i64 $BAD_COPY, i64 %to_read, i64 %bytes)
  unreachable
}

define void @gpu.nvvm.cp.async.ca.shared.global.4.s(ptr addrspace(3) %to, ptr addrspace(1) %from, i32 %size) {
  call void @start_copy(ptr addrspace(3) %to, ptr addrspace(1) %from, i64 4, i32 %size)
  ret void
}

define void @gpu.nvvm.cp.async.ca.shared.global.8.s(ptr addrspace(3) %to, ptr addrspace(1) %from, i32 %size) {
  call void @start_copy(ptr addrspace(3) %to, ptr addrspace(1) %from, i64 8, i32 %size)
  ret void
}

define void @gpu.nvvm.cp.async.cg.shared.global.16.s(ptr addrspace(3) %to, ptr addrspace(1) %from, i32 %size) {
  call void @start_copy(ptr addrspace(3) %to, ptr addrspace(1) %from, i64 16, i32 %size)
  ret void
}

define void @gpu.nvvm.cp.async.commit.group() {
  %groups = call ptr @queue_field(i64 2)
  call i64 @add_to(ptr %groups, i64 1)
  ret void
}

define void @gpu.nvvm.cp.async.wait.group(i32 %may_be_pending) {
entry:
  %started_at = call ptr @queue_field(i64 0)
  %landed_at = call ptr @queue_field(i64 1)
  %groups_at = call ptr @queue_field(i64 2)
  %started = load i64, ptr %started_at
  %groups = load i64, ptr %groups_at
  %spared = zext i32 %may_be_pending to i64
  %first_spared = sub i64 %groups, %spared
  br label %each
each:
  %landed = load i64, ptr %landed_at
  %at = call ptr @queued(i64 %landed)
  %copy = load %Copy, ptr %at
  %group = extractvalue %Copy %copy, 5
  %exists = icmp ult i64 %landed, %started
  %is_due = icmp slt i64 %group, %first_spared
  %lands = and i1 %exists, %is_due
  br i1 %lands, label %land, label %done
land:
  %target = extractvalue %Copy %copy, 0
  %source = extractvalue %Copy %copy, 1
  %offset = extractvalue %Copy %copy, 2
  %bytes = extractvalue %Copy %copy, 3
  %to_read = extractvalue %Copy %copy, 4
  call void @stamp(i64 %offset, i64 %bytes, i1 true)
  call void @llvm.memset(ptr %target, i8 0, i64 %bytes, i1 false)
  call void @llvm.memcpy(ptr %target, ptr %source, i64 %to_read, i1 false)
  call i64 @add_to(ptr %landed_at, i64 1)
  br label %each
done:
  ret void
}
