// RUN: devir-opt %s --simplify | FileCheck %s

!host = tensor<2xf32, #devir.device<"cpu">>
!gpu = tensor<2xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @folds_and_keeps_the_sign_of_zero
// CHECK-NEXT: dense<[-0.000000e+00, -2.000000e+00]>
// CHECK-NEXT: return
func.func @folds_and_keeps_the_sign_of_zero() -> !host {
  %0 = "devir.constant"() {value = dense<[0.0, 2.0]> : tensor<2xf32>} : () -> !host
  %1 = "devir.neg"(%0) : (!host) -> !host
  return %1 : !host
}

// CHECK-LABEL: @keeps_a_mismatch
// CHECK: devir.neg
func.func @keeps_a_mismatch() -> !gpu {
  %0 = "devir.constant"() {value = dense<[0.0, 2.0]> : tensor<2xf32>} : () -> !host
  %1 = "devir.neg"(%0) : (!host) -> !gpu
  return %1 : !gpu
}

// CHECK-LABEL: @leaves_a_fault_to_run_time
// CHECK: devir.floor_divide
func.func @leaves_a_fault_to_run_time() -> tensor<i32> {
  %0 = "devir.constant"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %1 = "devir.floor_divide"(%0, %0) : (tensor<i32>, tensor<i32>) -> tensor<i32>
  return %1 : tensor<i32>
}

// CHECK-LABEL: @merges_equal_ops
// CHECK: %[[EXP:.*]] = "devir.exp"
// CHECK-NEXT: "devir.add"(%[[EXP]], %[[EXP]])
func.func @merges_equal_ops(%x: !host) -> !host {
  %0 = "devir.exp"(%x) : (!host) -> !host
  %1 = "devir.exp"(%x) : (!host) -> !host
  %2 = "devir.add"(%0, %1) : (!host, !host) -> !host
  return %2 : !host
}

// CHECK-LABEL: @moves_a_relayout_until_it_cancels
// CHECK-NEXT: "devir.relu"(%arg0)
// CHECK-NEXT: return
func.func @moves_a_relayout_until_it_cancels(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = "devir.relayout"(%x) {dims = [1, 0]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %1 = "devir.relu"(%0) : (tensor<3x2xf32>) -> tensor<3x2xf32>
  %2 = "devir.permute"(%1) {dims = [1, 0]} : (tensor<3x2xf32>) -> tensor<2x3xf32>
  return %2 : tensor<2x3xf32>
}
