; mma, and the other arithmetic that only GPUs have.
;
; For mma, each lane puts its words in the whole matrices, where a is [16][8] words, b is [8][8] words with the
; depth first, and c and d are [16][8] floats. The last lane multiplies them for the warp.

%Sums = type { float, float, float, float }
%Row = type <8 x double>

; The formats of words are 0 for tf32, 1 for two bf16 and 2 for two f16. This gives the first or the second
; number of each of 8 words.
define internal %Row @decode(ptr %matrix, i64 %row, i64 %format, i1 %is_second) alwaysinline {
  %at = getelementptr <8 x i32>, ptr %matrix, i64 %row
  %words = load <8 x i32>, ptr %at, align 4
  %high = lshr <8 x i32> %words, splat (i32 16)
  %chosen = select i1 %is_second, <8 x i32> %high, <8 x i32> %words
  %tf32_bits = and <8 x i32> %words, splat (i32 u0xFFFFE000)
  %bf16_bits = shl <8 x i32> %chosen, splat (i32 16)
  %is_tf32 = icmp eq i64 %format, 0
  %bits = select i1 %is_tf32, <8 x i32> %tf32_bits, <8 x i32> %bf16_bits
  %truncated = bitcast <8 x i32> %bits to <8 x float>
  %f16_bits = trunc <8 x i32> %chosen to <8 x i16>
  %halves = bitcast <8 x i16> %f16_bits to <8 x half>
  %widened = fpext <8 x half> %halves to <8 x float>
  %is_f16 = icmp eq i64 %format, 2
  %floats = select i1 %is_f16, <8 x float> %widened, <8 x float> %truncated
  %doubles = fpext <8 x float> %floats to %Row
  ret %Row %doubles
}

; `sums` plus the products of the first numbers of the words, or of the second, for one row of a.
define internal %Row @add_products(%Row %sums, i64 %row, i64 %format, i1 %is_second) alwaysinline {
entry:
  %a = call %Row @decode(ptr $a, i64 %row, i64 %format, i1 %is_second)
  br label %each
each:
  %word = phi i64 [0, %entry], [%next, %each]
  %before = phi %Row [%sums, %entry], [%after, %each]
  %element = extractelement %Row %a, i64 %word
  %one = insertelement %Row poison, double %element, i64 0
  %factor = shufflevector %Row %one, %Row poison, <8 x i32> zeroinitializer
  %b = call %Row @decode(ptr $b, i64 %word, i64 %format, i1 %is_second)
  %after = call %Row @llvm.fmuladd.v8f64(%Row %factor, %Row %b, %Row %before)
  %next = add i64 %word, 1
  %more = icmp ult i64 %next, 8
  br i1 %more, label %each, label %done, !llvm.loop !0
done:
  ret %Row %after
}
!0 = distinct !{!0, !{!"llvm.loop.unroll.full"}}

define internal void @multiply(i64 %format) alwaysinline {
entry:
  br label %each
each:
  %row = phi i64 [0, %entry], [%next, %each]
  %c_at = getelementptr <8 x float>, ptr $c, i64 %row
  %c = load <8 x float>, ptr %c_at, align 4
  %start = fpext <8 x float> %c to %Row
  %of_first = call %Row @add_products(%Row %start, i64 %row, i64 %format, i1 false)
  %of_both = call %Row @add_products(%Row %of_first, i64 %row, i64 %format, i1 true)
  %is_tf32 = icmp eq i64 %format, 0
  %sums = select i1 %is_tf32, %Row %of_first, %Row %of_both
  ; Tensor cores round towards zero, so the bits that a float lacks are dropped.
  %bits = bitcast %Row %sums to <8 x i64>
  %kept = and <8 x i64> %bits, splat (i64 u0xFFFFFFFFE0000000)
  %truncated = bitcast <8 x i64> %kept to %Row
  %d = fptrunc %Row %truncated to <8 x float>
  %d_at = getelementptr <8 x float>, ptr $d, i64 %row
  store <8 x float> %d, ptr %d_at, align 4
  %next = add i64 %row, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %each, label %done
done:
  ret void
}

define internal void @multiply_tf32() noinline {
  call void @multiply(i64 0)
  ret void
}

define internal void @multiply_bf16() noinline {
  call void @multiply(i64 1)
  ret void
}

define internal void @multiply_f16() noinline {
  call void @multiply(i64 2)
  ret void
}

define internal ptr @element(ptr %matrix, i64 %row, i64 %column, i64 %down, i64 %right) alwaysinline {
  %corner = getelementptr [8 x i32], ptr %matrix, i64 %row, i64 %column
  %at = getelementptr [8 x i32], ptr %corner, i64 %down, i64 %right
  ret ptr %at
}

define internal %Sums @mma(ptr %multiply, i32 %a0, i32 %a1, i32 %a2, i32 %a3, i32 %b0, i32 %b1,
                           float %c0, float %c1, float %c2, float %c3) alwaysinline {
  %lane = call i64 @lane()
  %group = lshr i64 %lane, 2
  %member = and i64 %lane, 3
  %pair = shl i64 %member, 1
  %a0_at = call ptr @element(ptr $a, i64 %group, i64 %member, i64 0, i64 0)
  %a1_at = call ptr @element(ptr $a, i64 %group, i64 %member, i64 8, i64 0)
  %a2_at = call ptr @element(ptr $a, i64 %group, i64 %member, i64 0, i64 4)
  %a3_at = call ptr @element(ptr $a, i64 %group, i64 %member, i64 8, i64 4)
  %b0_at = call ptr @element(ptr $b, i64 %member, i64 %group, i64 0, i64 0)
  %b1_at = call ptr @element(ptr $b, i64 %member, i64 %group, i64 4, i64 0)
  %c0_at = call ptr @element(ptr $c, i64 %group, i64 %pair, i64 0, i64 0)
  %c1_at = call ptr @element(ptr $c, i64 %group, i64 %pair, i64 0, i64 1)
  %c2_at = call ptr @element(ptr $c, i64 %group, i64 %pair, i64 8, i64 0)
  %c3_at = call ptr @element(ptr $c, i64 %group, i64 %pair, i64 8, i64 1)
  %d0_at = call ptr @element(ptr $d, i64 %group, i64 %pair, i64 0, i64 0)
  %d1_at = call ptr @element(ptr $d, i64 %group, i64 %pair, i64 0, i64 1)
  %d2_at = call ptr @element(ptr $d, i64 %group, i64 %pair, i64 8, i64 0)
  %d3_at = call ptr @element(ptr $d, i64 %group, i64 %pair, i64 8, i64 1)
  store i32 %a0, ptr %a0_at
  store i32 %a1, ptr %a1_at
  store i32 %a2, ptr %a2_at
  store i32 %a3, ptr %a3_at
  store i32 %b0, ptr %b0_at
  store i32 %b1, ptr %b1_at
  store float %c0, ptr %c0_at
  store float %c1, ptr %c1_at
  store float %c2, ptr %c2_at
  store float %c3, ptr %c3_at
  call void @meet_warp(ptr %multiply)
  %d0 = load float, ptr %d0_at
  %d1 = load float, ptr %d1_at
  %d2 = load float, ptr %d2_at
  %d3 = load float, ptr %d3_at
  %with0 = insertvalue %Sums poison, float %d0, 0
  %with1 = insertvalue %Sums %with0, float %d1, 1
  %with2 = insertvalue %Sums %with1, float %d2, 2
  %d = insertvalue %Sums %with2, float %d3, 3
  ret %Sums %d
}

define %Sums @gpu.nvvm.mma.m16n8k8.row.col.tf32(i32 %a0, i32 %a1, i32 %a2, i32 %a3, i32 %b0, i32 %b1,
                                                float %c0, float %c1, float %c2, float %c3) {
  %d = call %Sums @mma(ptr @multiply_tf32, i32 %a0, i32 %a1, i32 %a2, i32 %a3, i32 %b0, i32 %b1,
                       float %c0, float %c1, float %c2, float %c3)
  ret %Sums %d
}

define %Sums @gpu.nvvm.mma.m16n8k16.row.col.bf16(i32 %a0, i32 %a1, i32 %a2, i32 %a3, i32 %b0, i32 %b1,
                                                 float %c0, float %c1, float %c2, float %c3) {
  %d = call %Sums @mma(ptr @multiply_bf16, i32 %a0, i32 %a1, i32 %a2, i32 %a3, i32 %b0, i32 %b1,
                       float %c0, float %c1, float %c2, float %c3)
  ret %Sums %d
}

%Pair = type <2 x half>

define %Sums @gpu.nvvm.mma.m16n8k16.row.col.f32.f32(%Pair %a0, %Pair %a1, %Pair %a2, %Pair %a3,
                                                    %Pair %b0, %Pair %b1,
                                                    float %c0, float %c1, float %c2, float %c3) {
  %a0_bits = bitcast %Pair %a0 to i32
  %a1_bits = bitcast %Pair %a1 to i32
  %a2_bits = bitcast %Pair %a2 to i32
  %a3_bits = bitcast %Pair %a3 to i32
  %b0_bits = bitcast %Pair %b0 to i32
  %b1_bits = bitcast %Pair %b1 to i32
  %d = call %Sums @mma(ptr @multiply_f16, i32 %a0_bits, i32 %a1_bits, i32 %a2_bits, i32 %a3_bits,
                       i32 %b0_bits, i32 %b1_bits, float %c0, float %c1, float %c2, float %c3)
  ret %Sums %d
}

define %Sums @gpu.nvvm.mma.m16n8k8.row.col.f32.f32(%Pair %a0, %Pair %a1, %Pair %b0,
                                                   float %c0, float %c1, float %c2, float %c3) {
  %d = call %Sums @gpu.nvvm.mma.m16n8k16.row.col.f32.f32(
    %Pair %a0, %Pair %a1, %Pair zeroinitializer, %Pair zeroinitializer, %Pair %b0, %Pair zeroinitializer,
    float %c0, float %c1, float %c2, float %c3)
  ret %Sums %d
}

; Rounds to nearest, ties to even. The first operand becomes the high half.
define <2 x bfloat> @gpu.nvvm.ff2bf16x2.rn(float %high, float %low) {
  %with_low = insertelement <2 x float> poison, float %low, i64 0
  %floats = insertelement <2 x float> %with_low, float %high, i64 1
  %bits = bitcast <2 x float> %floats to <2 x i32>
  %kept = lshr <2 x i32> %bits, splat (i32 16)
  %odd = and <2 x i32> %kept, splat (i32 1)
  %nearly_half = add <2 x i32> %bits, splat (i32 u0x7FFF)
  %carried = add <2 x i32> %nearly_half, %odd
  %rounded = lshr <2 x i32> %carried, splat (i32 16)
  %is_nan = fcmp uno <2 x float> %floats, %floats
  %chosen = select <2 x i1> %is_nan, <2 x i32> splat (i32 u0x7FFF), <2 x i32> %rounded
  %narrow = trunc <2 x i32> %chosen to <2 x i16>
  %result = bitcast <2 x i16> %narrow to <2 x bfloat>
  ret <2 x bfloat> %result
}

define float @gpu.nvvm.ex2.approx.ftz.f32(float %x) {
  %power = call float @llvm.exp2.f32(float %x)
  %is_subnormal = fcmp olt float %x, -126.0
  %result = select i1 %is_subnormal, float 0.0, float %power
  ret float %result
}

; Exact if the sum fits a double. A float that was rounded away from zero steps back.
define float @gpu.nvvm.fma.rz.f(float %a, float %b, float %c) {
  %wide_a = fpext float %a to double
  %wide_b = fpext float %b to double
  %wide_c = fpext float %c to double
  %sum = call double @llvm.fmuladd.f64(double %wide_a, double %wide_b, double %wide_c)
  %nearest = fptrunc double %sum to float
  %wide_nearest = fpext float %nearest to double
  %magnitude = call double @llvm.fabs.f64(double %sum)
  %nearest_magnitude = call double @llvm.fabs.f64(double %wide_nearest)
  %is_beyond = fcmp ogt double %nearest_magnitude, %magnitude
  %step = zext i1 %is_beyond to i32
  %bits = bitcast float %nearest to i32
  %result_bits = sub i32 %bits, %step
  %result = bitcast i32 %result_bits to float
  ret float %result
}
