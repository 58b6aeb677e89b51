// RUN: devir-opt %s --fuse --split-input-file --verify-diagnostics | FileCheck %s

!t = tensor<?x8xf32, #devir.device<"cpu">>
!row = tensor<?x1xf32, #devir.device<"cpu">>

// CHECK-LABEL: @a_reduction_joins_the_ops_around_it
// CHECK-NEXT: devir.fused
// CHECK-NEXT: devir.exp
// CHECK-NEXT: devir.sum
// CHECK-NEXT: devir.div
// CHECK-NEXT: devir.yield
func.func @a_reduction_joins_the_ops_around_it(%x: !t) -> !t {
  %0 = "devir.exp"(%x) : (!t) -> !t
  %1 = "devir.sum"(%0) {dims = [1], keepdim = true} : (!t) -> !row
  %2 = "devir.div"(%0, %1) : (!t, !row) -> !t
  return %2 : !t
}

!column = tensor<8xf32, #devir.device<"cpu">>

// CHECK-LABEL: @costly_work_is_not_repeated
// CHECK: devir.tanh
// CHECK-NEXT: devir.yield
func.func @costly_work_is_not_repeated(%x: !t, %y: !column) -> !t {
  %0 = "devir.tanh"(%y) : (!column) -> !column
  %1 = "devir.add"(%x, %0) : (!t, !column) -> !t
  return %1 : !t
}

// CHECK-LABEL: @a_result_gets_its_own_memory
// CHECK: %[[COPY:.*]] = "devir.fused"
// CHECK: return %[[COPY]]
func.func @a_result_gets_its_own_memory(%x: !column) -> !column {
  return %x : !column
}

// -----

!t = tensor<4xf32, #devir.device<"cpu">>
func.func @composite(%x: !t) -> !t {
  // expected-error@+1 {{'devir.softmax' op has no kernel on cpu; run --decompose}}
  %0 = "devir.softmax"(%x) {dim = 0} : (!t) -> !t
  return %0 : !t
}

// -----

!t = tensor<4xf32, #devir.device<"cpu">>
func.func @scalar(%x: !t, %factor: f64) -> !t {
  // expected-error@+1 {{run --replace-mul-tensor-with-mul-and-full first}}
  %0 = "devir.mul_tensor"(%x, %factor) : (!t, f64) -> !t
  return %0 : !t
}

// -----

!t = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
func.func @mismatch(%x: !gpu) -> !t {
  // expected-error@+1 {{run --insert-device-copies first}}
  %0 = "devir.neg"(%x) : (!gpu) -> !t
  return %0 : !t
}

// -----

!t = tensor<?x8xf32, #devir.device<"cuda:0">>
!row = tensor<?x1xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @a_norm_also_stores_its_input
// CHECK-NEXT: %[[BOTH:.*]]:2 = "devir.fused"
// CHECK-NEXT: %[[SUM:.*]] = "devir.add"
// CHECK-NEXT: devir.sum
// CHECK-NEXT: %[[NORM:.*]] = "devir.div"
// CHECK-NEXT: "devir.yield"(%[[NORM]], %[[SUM]])
// CHECK: return %[[BOTH]]#1, %[[BOTH]]#0
func.func @a_norm_also_stores_its_input(%x: !t) -> (!t, !t) {
  %0 = "devir.add"(%x, %x) : (!t, !t) -> !t
  %1 = "devir.sum"(%0) {dims = [1], keepdim = true} : (!t) -> !row
  %2 = "devir.div"(%0, %1) : (!t, !row) -> !t
  return %0, %2 : !t, !t
}

// -----

!x = tensor<1x8xf32, #devir.device<"cuda:0">>
!sum = tensor<1x1xf32, #devir.device<"cuda:0">>
!w = tensor<6x8x1xf32, #devir.device<"cuda:0">>
!both = tensor<1x6xf32, #devir.device<"cuda:0">>
!y = tensor<1x3xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @one_row_takes_the_norm_before_and_the_gate_after
// CHECK-NEXT: "devir.fused"
// CHECK-NOT: "devir.fused"
// CHECK: return
func.func @one_row_takes_the_norm_before_and_the_gate_after(%x: !x, %w: !w) -> !y {
  %0 = "devir.sum"(%x) {dims = [1], keepdim = true} : (!x) -> !sum
  %1 = "devir.div"(%x, %0) : (!x, !sum) -> !x
  %2 = "devir.packed_matmul"(%1, %w) {columns = 6} : (!x, !w) -> !both
  %3 = "devir.slice"(%2) {dim = 1, start = 0, length = 3} : (!both) -> !y
  %4 = "devir.slice"(%2) {dim = 1, start = 3, length = 3} : (!both) -> !y
  %5 = "devir.mul"(%3, %4) : (!y, !y) -> !y
  return %5 : !y
}
