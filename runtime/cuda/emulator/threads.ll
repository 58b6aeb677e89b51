; Runs a grid of emulated GPU threads on one host thread, and checks their memory accesses.
; kernels.py mirrors %Launch and the error numbers. instrument.py makes kernels call the functions here.

%Launch = type {
  i64,          ; 0  the first error, or 0
  i64, i64,     ; 1, 2  its details
  i64, i64,     ; 3, 4  the running thread and block
  i64, i64,     ; 5, 6  the threads in a block, and the blocks
  ptr,          ; 7  the kernel's parameters
  i64, ptr,     ; 8, 9  the number of regions, and each %Region
  ptr,          ; 10 a %History for each byte of shared memory
  i64,          ; 11 the epoch, which grows at each barrier and block
  i64,          ; 12 where the running thread stopped: at a barrier (> 0), a shuffle (< 0) or its end (0)
  ptr,          ; 13 the threads' frames
  [32 x i32],   ; 14 what each lane gives to this shuffle
  [32 x i32],   ; 15 what each gave to the last one
  [128 x i8],   ; 16 where a forbidden access goes instead
  i64           ; 17 the first region that may only be read
}
; The regions are shared memory, the fault word, the results and then the inputs. A kernel's pointer is its
; region's number plus 1, shifted by 48 bits, plus 2^47, plus an offset. So no overrun can pass for an access
; to another region.
%Region = type { i64, i64 }   ; address, bytes
; The last write and read, each as (epoch << 11) + thread. Thread 2047 stands for several.
%History = type { i64, i64 }

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)

define internal void @fail(ptr %launch, i64 %error, i64 %a, i64 %b) cold noinline {
  %earlier = load i64, ptr %launch
  %is_first = icmp eq i64 %earlier, 0
  br i1 %is_first, label %record, label %done
record:
  store i64 %error, ptr %launch
  call void @set(ptr %launch, i64 1, i64 %a)
  call void @set(ptr %launch, i64 2, i64 %b)
  br label %done
done:
  ret void
}

define internal i64 @get(ptr %words, i64 %field) alwaysinline {
  %at = getelementptr i64, ptr %words, i64 %field
  %value = load i64, ptr %at
  ret i64 %value
}

define internal ptr @get_pointer(ptr %words, i64 %field) alwaysinline {
  %value = call i64 @get(ptr %words, i64 %field)
  %pointer = inttoptr i64 %value to ptr
  ret ptr %pointer
}

define internal void @set(ptr %words, i64 %field, i64 %value) alwaysinline {
  %at = getelementptr i64, ptr %words, i64 %field
  store i64 %value, ptr %at
  ret void
}

define i32 @devir_register(ptr %launch, i64 %field) {
  %value = call i64 @get(ptr %launch, i64 %field)
  %narrow = trunc i64 %value to i32
  ret i32 %narrow
}

; The host address for an access.
define ptr @devir_access(ptr %launch, ptr %pointer, i64 %bytes, i64 %alignment, i1 zeroext %writes) {
entry:
  %tagged = ptrtoint ptr %pointer to i64
  %tag = lshr i64 %tagged, 48
  %region = sub i64 %tag, 1
  %count = call i64 @get(ptr %launch, i64 8)
  %is_known = icmp ult i64 %region, %count
  br i1 %is_known, label %bounds, label %refuse
bounds:
  %regions = call ptr @get_pointer(ptr %launch, i64 9)
  %found = getelementptr %Region, ptr %regions, i64 %region
  %base = call i64 @get(ptr %found, i64 0)
  %size = call i64 @get(ptr %found, i64 1)
  %biased = and i64 %tagged, u0xFFFFFFFFFFFF
  %offset = sub i64 %biased, u0x800000000000
  %end = add i64 %offset, %bytes
  %starts_inside = icmp sge i64 %offset, 0
  %ends_inside = icmp sle i64 %end, %size
  %is_inside = and i1 %starts_inside, %ends_inside
  br i1 %is_inside, label %aligned, label %refuse
aligned:
  %address = add i64 %base, %offset
  %low_bits = sub i64 %alignment, 1
  %misfit = and i64 %address, %low_bits
  %is_aligned = icmp eq i64 %misfit, 0
  br i1 %is_aligned, label %writable, label %refuse
writable:
  %first_input_at = getelementptr %Launch, ptr %launch, i32 0, i32 17
  %first_input = load i64, ptr %first_input_at
  %is_input = icmp uge i64 %region, %first_input
  %writes_input = and i1 %writes, %is_input
  br i1 %writes_input, label %refuse, label %allowed
allowed:
  %is_shared = icmp eq i64 %region, 0
  br i1 %is_shared, label %shared, label %done
shared:
  call void @note_shared(ptr %launch, i64 %offset, i64 %end, i1 %writes)
  br label %done
done:
  %host = inttoptr i64 %address to ptr
  ret ptr %host
refuse:
  %error = phi i64 [1, %entry], [1, %bounds], [2, %aligned], [3, %writable]
  %negated = sub i64 0, %bytes
  %signed_bytes = select i1 %writes, i64 %negated, i64 %bytes
  call void @fail(ptr %launch, i64 %error, i64 %tagged, i64 %signed_bytes)
  %spare = getelementptr %Launch, ptr %launch, i32 0, i32 16
  %spare_end = getelementptr i8, ptr %spare, i64 63
  %spare_aligned = call ptr @llvm.ptrmask(ptr %spare_end, i64 -64)
  ret ptr %spare_aligned
}

; Whether a stamp is another thread's, with no barrier since.
define internal i1 @conflicts(i64 %stamp, i64 %own) alwaysinline {
  %difference = xor i64 %stamp, %own
  %less_one = sub i64 %difference, 1
  %result = icmp ult i64 %less_one, 2047
  ret i1 %result
}

define internal void @note_shared(ptr %launch, i64 %offset, i64 %end, i1 %writes) noinline {
entry:
  %histories = call ptr @get_pointer(ptr %launch, i64 10)
  %epoch = call i64 @get(ptr %launch, i64 11)
  %thread = call i64 @get(ptr %launch, i64 3)
  %now = shl i64 %epoch, 11
  %own = or i64 %now, %thread
  %several = or i64 %now, 2047
  br label %each
each:
  %byte = phi i64 [%offset, %entry], [%next, %note]
  %history = getelementptr %History, ptr %histories, i64 %byte
  %written = call i64 @get(ptr %history, i64 0)
  %read = call i64 @get(ptr %history, i64 1)
  %other_wrote = call i1 @conflicts(i64 %written, i64 %own)
  %other_read = call i1 @conflicts(i64 %read, i64 %own)
  %overwrites = and i1 %writes, %other_read
  %races = or i1 %other_wrote, %overwrites
  br i1 %races, label %race, label %note
note:
  %readers = select i1 %other_read, i64 %several, i64 %own
  %stamp = select i1 %writes, i64 %own, i64 %readers
  %field = select i1 %writes, i64 0, i64 1
  call void @set(ptr %history, i64 %field, i64 %stamp)
  %next = add i64 %byte, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %each, label %done
race:
  call void @fail(ptr %launch, i64 4, i64 %byte, i64 0)
  br label %done
done:
  ret void
}

; Where the running thread keeps its values while it waits.
define ptr @devir_frame(ptr %launch, i64 %bytes) {
entry:
  %padded = add i64 %bytes, 63
  %size = and i64 %padded, -64
  %field = getelementptr %Launch, ptr %launch, i32 0, i32 13
  %existing = load ptr, ptr %field
  %is_missing = icmp eq ptr %existing, null
  br i1 %is_missing, label %allocate, label %done
allocate:
  %threads = call i64 @get(ptr %launch, i64 5)
  %total = mul i64 %size, %threads
  %fresh = call ptr @aligned_alloc(i64 64, i64 %total)
  store ptr %fresh, ptr %field
  br label %done
done:
  %frames = load ptr, ptr %field
  %thread = call i64 @get(ptr %launch, i64 3)
  %offset = mul i64 %thread, %size
  %frame = getelementptr i8, ptr %frames, i64 %offset
  ret ptr %frame
}

define void @devir_stop(ptr %launch, i64 %site, i32 %offered) {
  call void @set(ptr %launch, i64 12, i64 %site)
  %thread = call i64 @get(ptr %launch, i64 3)
  %lane = and i64 %thread, 31
  %at = getelementptr %Launch, ptr %launch, i32 0, i32 14, i64 %lane
  store i32 %offered, ptr %at
  ret void
}

define i32 @devir_received(ptr %launch, i32 %bits) {
  %thread = call i32 @devir_register(ptr %launch, i64 3)
  %partner = xor i32 %thread, %bits
  %lane = and i32 %partner, 31
  %at = getelementptr %Launch, ptr %launch, i32 0, i32 15, i32 %lane
  %value = load i32, ptr %at
  ret i32 %value
}

; Runs a warp to its next barrier or its end, and returns that site. Its threads go one at a time, from
; shuffle to shuffle.
define internal i64 @run_warp(ptr %launch, ptr %kernel, ptr %handles, i64 %first, i1 %is_new) {
entry:
  %threads = call i64 @get(ptr %launch, i64 5)
  %warp_end = add i64 %first, 32
  %end = call i64 @llvm.umin(i64 %warp_end, i64 %threads)
  %offered = getelementptr %Launch, ptr %launch, i32 0, i32 14
  %received = getelementptr %Launch, ptr %launch, i32 0, i32 15
  br label %each
each:
  %thread = phi i64 [%first, %entry], [%next, %agrees], [%first, %shuffle]
  %starts = phi i1 [%is_new, %entry], [%starts, %agrees], [false, %shuffle]
  %expected = phi i64 [0, %entry], [%site, %agrees], [0, %shuffle]
  call void @set(ptr %launch, i64 3, i64 %thread)
  call void @set(ptr %launch, i64 12, i64 0)
  %slot = getelementptr ptr, ptr %handles, i64 %thread
  br i1 %starts, label %start, label %resume
start:
  %parameters = call ptr @get_pointer(ptr %launch, i64 7)
  %started = call ptr %kernel(ptr %launch, ptr %parameters)
  store ptr %started, ptr %slot
  br label %stopped
resume:
  %handle = load ptr, ptr %slot
  call void @llvm.coro.resume(ptr %handle)
  br label %stopped
stopped:
  %site = call i64 @get(ptr %launch, i64 12)
  %error = load i64, ptr %launch
  %has_failed = icmp ne i64 %error, 0
  br i1 %has_failed, label %done, label %compare
compare:
  %leads = icmp eq i64 %thread, %first
  %is_same = icmp eq i64 %site, %expected
  %is_convergent = or i1 %leads, %is_same
  br i1 %is_convergent, label %agrees, label %diverged
agrees:
  %next = add i64 %thread, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %each, label %together
together:
  %is_shuffle = icmp slt i64 %site, 0
  br i1 %is_shuffle, label %shuffle, label %done
shuffle:
  call void @llvm.memcpy(ptr %received, ptr %offered, i64 128, i1 false)
  br label %each
diverged:
  call void @fail(ptr %launch, i64 5, i64 %site, i64 %expected)
  br label %done
done:
  ret i64 %site
}

define internal void @run_block(ptr %launch, ptr %kernel, ptr %handles) {
entry:
  %threads = call i64 @get(ptr %launch, i64 5)
  br label %phase
phase:
  %is_new = phi i1 [true, %entry], [false, %together]
  %earlier = call i64 @get(ptr %launch, i64 11)
  %epoch = add i64 %earlier, 1
  call void @set(ptr %launch, i64 11, i64 %epoch)
  br label %each
each:
  %first = phi i64 [0, %phase], [%next, %agrees]
  %expected = phi i64 [0, %phase], [%site, %agrees]
  %site = call i64 @run_warp(ptr %launch, ptr %kernel, ptr %handles, i64 %first, i1 %is_new)
  %error = load i64, ptr %launch
  %has_failed = icmp ne i64 %error, 0
  br i1 %has_failed, label %done, label %compare
compare:
  %leads = icmp eq i64 %first, 0
  %is_same = icmp eq i64 %site, %expected
  %is_convergent = or i1 %leads, %is_same
  br i1 %is_convergent, label %agrees, label %diverged
agrees:
  %next = add i64 %first, 32
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %each, label %together
together:
  %is_barrier = icmp ne i64 %site, 0
  br i1 %is_barrier, label %phase, label %done
diverged:
  call void @fail(ptr %launch, i64 5, i64 %site, i64 %expected)
  br label %done
done:
  ret void
}

define void @devir_run_grid(ptr %launch, ptr %kernel) {
entry:
  %handles = alloca [1024 x ptr]
  %blocks = call i64 @get(ptr %launch, i64 6)
  %regions = call ptr @get_pointer(ptr %launch, i64 9)
  %shared = call ptr @get_pointer(ptr %regions, i64 0)
  %shared_bytes = call i64 @get(ptr %regions, i64 1)
  br label %test
test:
  %block = phi i64 [0, %entry], [%next, %each]
  %error = load i64, ptr %launch
  %is_well = icmp eq i64 %error, 0
  %more = icmp ult i64 %block, %blocks
  %goes_on = and i1 %is_well, %more
  br i1 %goes_on, label %each, label %done
each:
  call void @set(ptr %launch, i64 4, i64 %block)
  call void @llvm.memset(ptr %shared, i8 -1, i64 %shared_bytes, i1 false)
  call void @run_block(ptr %launch, ptr %kernel, ptr %handles)
  %next = add i64 %block, 1
  br label %test
done:
  %frames = call ptr @get_pointer(ptr %launch, i64 13)
  call void @free(ptr %frames)
  ret void
}
