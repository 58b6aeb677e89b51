// RUN: devir-opt %s --canonicalize --split-input-file | FileCheck %s
// RUN: devir-opt %s -p 'builtin.module(func.func(canonicalize{top-down=false}))' --split-input-file | FileCheck %s

!t = tensor<2x3xf32, #devir.device<"cuda:0">>
!turned = tensor<3x2xf32, #devir.device<"cuda:0">>
// CHECK-LABEL: @identities
// CHECK-NEXT: return %arg0
func.func @identities(%x: !t) -> !t {
  %half = arith.constant 0.5 : f64
  %one = arith.addf %half, %half : f64
  %0 = "devir.permute"(%x) {dims = [1, 0]} : (!t) -> !turned
  %1 = "devir.permute"(%0) {dims = [1, 0]} : (!turned) -> !t
  %2 = "devir.mul_tensor"(%1, %one) : (!t, f64) -> !t
  %3 = "devir.neg"(%2) : (!t) -> !t
  %4 = "devir.neg"(%3) : (!t) -> !t
  %5 = "devir.reshape"(%4) : (!t) -> !turned
  %6 = "devir.reshape"(%5) : (!turned) -> !t
  %7 = "devir.copy"(%6) : (!t) -> !t
  return %7 : !t
}

// -----

!t = tensor<2xf32>
// CHECK-LABEL: @constants
// CHECK-DAG: %[[TWO:.*]] = arith.constant 2 : index
// CHECK-DAG: %[[SUM:.*]] = "devir.constant"() {value = dense<[2.000000e+00, 4.000000e+00]>
// CHECK-DAG: %[[NEG:.*]] = "devir.neg"
// CHECK: return %[[SUM]], %[[NEG]], %[[TWO]]
func.func @constants() -> (!t, !t, index) {
  %c = "devir.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> !t
  %w = "devir.weight"() {key = "absent"} : () -> !t
  %0 = "devir.add"(%c, %c) : (!t, !t) -> !t
  %1 = "devir.neg"(%w) : (!t) -> !t
  %n = "devir.dim"(%1) {dim = 0} : (!t) -> index
  return %0, %1, %n : !t, !t, index
}

// -----

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
// A change of device, a change of type and a demand on a size all stay.
// CHECK-LABEL: @kept
// CHECK-NEXT: devir.copy
// CHECK-NEXT: devir.reshape
// CHECK-NEXT: devir.cast
func.func @kept(%x: !host, %y: tensor<?xf32>, %z: tensor<4xf32>) -> (!gpu, tensor<4xf32>, tensor<?xf32>) {
  %0 = "devir.copy"(%x) : (!host) -> !gpu
  %1 = "devir.reshape"(%y) : (tensor<?xf32>) -> tensor<4xf32>
  %2 = "devir.cast"(%z) : (tensor<4xf32>) -> tensor<?xf32>
  return %0, %1, %2 : !gpu, tensor<4xf32>, tensor<?xf32>
}

// -----

// MLIR's own patterns still apply, also where devir cannot follow the function.
// CHECK-LABEL: @foreign
// CHECK-NEXT: return %arg0
func.func @foreign(%x: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %0 = arith.addi %x, %zero : i32
  return %0 : i32
}
