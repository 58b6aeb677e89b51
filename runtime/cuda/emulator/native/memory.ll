; Checks and counts the memory accesses of kernels.

; The regions are shared memory, the fault word, the results and then the inputs. A kernel's pointer is its
; region's number plus 1, shifted by 48 bits, plus 2^47, plus an offset. So no overrun can pass for an access
; to another region.
%Region = type { i64, i64 }   ; address, bytes

define internal i64 @offset_of(i64 %tagged) alwaysinline {
  %biased = and i64 %tagged, u0xFFFFFFFFFFFF
  %offset = sub i64 %biased, u0x800000000000
  ret i64 %offset
}

; The host address of bytes that must be in one of `count` regions from `first` on.
define internal ptr @locate(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes,
                            i64 %first, i64 %count) alwaysinline {
entry:
  %tag = lshr i64 %tagged, 48
  %region = sub i64 %tag, 1
  %among = sub i64 %region, %first
  %is_known = icmp ult i64 %among, %count
  br i1 %is_known, label %bounds, label %refuse
bounds:
  %regions = load ptr, ptr $regions
  %base_at = getelementptr %Region, ptr %regions, i64 %region, i32 0
  %size_at = getelementptr %Region, ptr %regions, i64 %region, i32 1
  %base = load i64, ptr %base_at
  %size = load i64, ptr %size_at
  %offset = call i64 @offset_of(i64 %tagged)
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
  %first_input = load i64, ptr $first_input
  %is_input = icmp uge i64 %region, %first_input
  %writes_input = and i1 %writes, %is_input
  br i1 %writes_input, label %refuse, label %done
done:
  %host = inttoptr i64 %address to ptr
  ret ptr %host
refuse:
  %error = phi i64 [$WRONG_SPACE, %entry], [$OUT_OF_BOUNDS, %bounds],
                   [$MISALIGNED, %aligned], [$READ_ONLY, %writable]
  %negated = sub i64 0, %bytes
  %signed_bytes = select i1 %writes, i64 %negated, i64 %bytes
  call void @fail(i64 %error, i64 %tagged, i64 %signed_bytes)
  unreachable
}

define internal ptr @locate_global(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes) alwaysinline {
  %count = load i64, ptr $global_regions
  %host = call ptr @locate(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes, i64 1, i64 %count)
  call i64 @add_to(ptr $global_bytes, i64 %bytes)
  ret ptr %host
}

define internal ptr @locate_shared(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes) alwaysinline {
  %host = call ptr @locate(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes, i64 0, i64 1)
  ret ptr %host
}

define internal ptr @access_shared(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes,
                                   i64 %site) alwaysinline {
  %host = call ptr @locate_shared(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes)
  %offset = call i64 @offset_of(i64 %tagged)
  call void @stamp(i64 %offset, i64 %bytes, i1 %writes)
  call void @log_access(i64 %site, i64 %offset, i64 %bytes, i64 %alignment)
  ret ptr %host
}

; The host address for a load or a store.
define ptr @gpu.access(ptr %pointer, i64 %bytes, i64 %alignment, i64 %is_write, i64 %site) {
  %tagged = ptrtoint ptr %pointer to i64
  %writes = icmp ne i64 %is_write, 0
  %tag = lshr i64 %tagged, 48
  %is_shared = icmp eq i64 %tag, 1
  br i1 %is_shared, label %shared, label %global
shared:
  %in_shared = call ptr @access_shared(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes, i64 %site)
  ret ptr %in_shared
global:
  %in_global = call ptr @locate_global(i64 %tagged, i64 %bytes, i64 %alignment, i1 %writes)
  ret ptr %in_global
}

; Races. Each byte of shared memory has a stamp of its last write and one of its last read: the clock times 64
; plus the lane, or plus 32 for several. The clock ticks when a warp starts, and when it synchronizes.

define internal void @reset_shared() alwaysinline {
  %regions = load ptr, ptr $regions
  %shared = load ptr, ptr %regions
  %bytes_at = getelementptr %Region, ptr %regions, i64 0, i32 1
  %bytes = load i64, ptr %bytes_at
  call void @llvm.memset(ptr %shared, i8 -1, i64 %bytes, i1 false)
  %stamp_bytes = mul i64 %bytes, 4
  call void @llvm.memset(ptr $write_stamps, i8 0, i64 %stamp_bytes, i1 false)
  call void @llvm.memset(ptr $read_stamps, i8 0, i64 %stamp_bytes, i1 false)
  store i64 1, ptr $clock
  store i64 1, ptr $warp_start
  store i64 1, ptr $last_barrier
  ret void
}

define internal <16 x i32> @spread(i64 %number) alwaysinline {
  %narrow = trunc i64 %number to i32
  %one = insertelement <16 x i32> poison, i32 %narrow, i64 0
  %all = shufflevector <16 x i32> %one, <16 x i32> poison, <16 x i32> zeroinitializer
  ret <16 x i32> %all
}

define internal <16 x i32> @stamp_at(ptr %time) alwaysinline {
  %clock = load i64, ptr %time
  %stamp = shl i64 %clock, 6
  %all = call <16 x i32> @spread(i64 %stamp)
  ret <16 x i32> %all
}

; Which stamps an earlier warp has made since the last barrier.
define internal <16 x i1> @by_other_warp(<16 x i32> %stamps) alwaysinline {
  %barrier = call <16 x i32> @stamp_at(ptr $last_barrier)
  %start = call <16 x i32> @stamp_at(ptr $warp_start)
  %is_since = icmp uge <16 x i32> %stamps, %barrier
  %is_before = icmp ult <16 x i32> %stamps, %start
  %result = and <16 x i1> %is_since, %is_before
  ret <16 x i1> %result
}

; Which stamps another lane has made since this warp last synchronized.
define internal <16 x i1> @by_other_lane(<16 x i32> %stamps, <16 x i32> %own) alwaysinline {
  %difference = xor <16 x i32> %stamps, %own
  %less_one = sub <16 x i32> %difference, splat (i32 1)
  %result = icmp ult <16 x i32> %less_one, splat (i32 63)
  ret <16 x i1> %result
}

define internal void @stamp(i64 %offset, i64 %bytes, i1 %writes) alwaysinline {
entry:
  %now = call <16 x i32> @stamp_at(ptr $clock)
  %lane = call i64 @lane()
  %lanes = call <16 x i32> @spread(i64 %lane)
  %own = or <16 x i32> %now, %lanes
  %several = or <16 x i32> %now, splat (i32 32)
  %end = add i64 %offset, %bytes
  br label %each
each:
  %byte = phi i64 [%offset, %entry], [%next, %mark]
  %is_touched = call <16 x i1> @llvm.get.active.lane.mask.v16i1.i64(i64 %byte, i64 %end)
  %written_at = getelementptr i32, ptr $write_stamps, i64 %byte
  %read_at = getelementptr i32, ptr $read_stamps, i64 %byte
  %written = load <16 x i32>, ptr %written_at, align 4
  %read = load <16 x i32>, ptr %read_at, align 4
  %warp_wrote = call <16 x i1> @by_other_warp(<16 x i32> %written)
  %lane_wrote = call <16 x i1> @by_other_lane(<16 x i32> %written, <16 x i32> %own)
  %warp_read = call <16 x i1> @by_other_warp(<16 x i32> %read)
  %lane_read = call <16 x i1> @by_other_lane(<16 x i32> %read, <16 x i32> %own)
  %other_wrote = or <16 x i1> %warp_wrote, %lane_wrote
  %other_read = or <16 x i1> %warp_read, %lane_read
  %overwrites = select i1 %writes, <16 x i1> %other_read, <16 x i1> zeroinitializer
  %conflicts = or <16 x i1> %other_wrote, %overwrites
  %races = and <16 x i1> %conflicts, %is_touched
  %racing = bitcast <16 x i1> %races to i16
  %is_safe = icmp eq i16 %racing, 0
  br i1 %is_safe, label %mark, label %race
mark:
  ; Another warp's read stays, since it races with every write up to the barrier.
  %lane_readers = select <16 x i1> %lane_read, <16 x i32> %several, <16 x i32> %own
  %readers = select <16 x i1> %warp_read, <16 x i32> %read, <16 x i32> %lane_readers
  %stamps = select i1 %writes, <16 x i32> %own, <16 x i32> %readers
  %stamps_at = select i1 %writes, ptr %written_at, ptr %read_at
  call void @llvm.masked.store.v16i32.p0(<16 x i32> %stamps, ptr align 4 %stamps_at, <16 x i1> %is_touched)
  %next = add i64 %byte, 16
  %more = icmp slt i64 %next, %end
  br i1 %more, label %each, label %done
race:
  %wide = zext i16 %racing to i64
  %within = call i64 @llvm.cttz.i64(i64 %wide, i1 true)
  %first = add i64 %byte, %within
  call void @fail(i64 $RACE, i64 %first, i64 0)
  unreachable
done:
  ret void
}

; Adds a row to the log from which traffic.py finds bank conflicts, if it is kept.
define internal void @log_access(i64 %site, i64 %offset, i64 %bytes, i64 %alignment) alwaysinline {
entry:
  %log = load ptr, ptr $log
  %skips = icmp eq ptr %log, null
  br i1 %skips, label %done, label %append
append:
  %length = call i64 @add_to(ptr $log_length, i64 1)
  %is_full = icmp eq i64 %length, $LOG_ROWS
  %position = sub i64 %length, 1
  %meetings = load i64, ptr $meetings
  %lane = call i64 @lane()
  %with_meetings = insertvalue [6 x i64] poison, i64 %meetings, 0
  %with_site = insertvalue [6 x i64] %with_meetings, i64 %site, 1
  %with_lane = insertvalue [6 x i64] %with_site, i64 %lane, 2
  %with_offset = insertvalue [6 x i64] %with_lane, i64 %offset, 3
  %with_bytes = insertvalue [6 x i64] %with_offset, i64 %bytes, 4
  %row = insertvalue [6 x i64] %with_bytes, i64 %alignment, 5
  %at = getelementptr [6 x i64], ptr %log, i64 %position
  store [6 x i64] %row, ptr %at
  br i1 %is_full, label %pause, label %done
pause:
  call void @pause()
  br label %done
done:
  ret void
}
