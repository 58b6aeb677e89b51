// RUN: devir-opt %s --recognize-attention | FileCheck %s

!q = tensor<?x8xf32, #devir.device<"cuda:0">>
!kt = tensor<8x6xf32, #devir.device<"cuda:0">>
!v = tensor<6x8xf32, #devir.device<"cuda:0">>
!scores = tensor<?x6xf32, #devir.device<"cuda:0">>
!bias = tensor<6xf32, #devir.device<"cuda:0">>
!number = tensor<f32, #devir.device<"cuda:0">>

// CHECK-LABEL: @scaled_and_masked
// CHECK-NOT:  devir.matmul
// CHECK:      %[[K:.*]] = "devir.permute"(%arg1)
// CHECK-NEXT: %[[RESULT:.*]] = "devir.explicit_attention"(%arg0, %[[K]], %arg2, %arg3) {{.*}}scale = 2.5{{0*}}e-01
// CHECK-NEXT: return %[[RESULT]]
func.func @scaled_and_masked(%q: !q, %kt: !kt, %v: !v, %bias: !bias) -> !q {
  %four = arith.constant 4.0 : f64
  %divisor = "devir.full"(%four) : (f64) -> !number
  %0 = "devir.matmul"(%q, %kt) : (!q, !kt) -> !scores
  %1 = "devir.div"(%0, %divisor) : (!scores, !number) -> !scores
  %2 = "devir.add"(%1, %bias) : (!scores, !bias) -> !scores
  %3 = "devir.softmax"(%2) {dim = 1} : (!scores) -> !scores
  %4 = "devir.matmul"(%3, %v) : (!scores, !v) -> !q
  return %4 : !q
}

// CHECK-LABEL: @probabilities_that_are_returned
// CHECK-NOT:  attention
func.func @probabilities_that_are_returned(%q: !q, %kt: !kt, %v: !v) -> (!q, !scores) {
  %0 = "devir.matmul"(%q, %kt) : (!q, !kt) -> !scores
  %1 = "devir.softmax"(%0) {dim = 1} : (!scores) -> !scores
  %2 = "devir.matmul"(%1, %v) : (!scores, !v) -> !q
  return %2, %1 : !q, !scores
}

// CHECK-LABEL: @another_op_between
// CHECK-NOT:  attention
func.func @another_op_between(%q: !q, %kt: !kt, %v: !v) -> !q {
  %0 = "devir.matmul"(%q, %kt) : (!q, !kt) -> !scores
  %1 = "devir.tanh"(%0) : (!scores) -> !scores
  %2 = "devir.softmax"(%1) {dim = 1} : (!scores) -> !scores
  %3 = "devir.matmul"(%2, %v) : (!scores, !v) -> !q
  return %3 : !q
}
