// The forms that the documentation promises, read as written.
// RUN: devir-opt %s > %t
// RUN: devir-opt %t | diff %t -
// RUN: %roundtrip | diff %t -
// RUN: FileCheck %s < %t

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>

// CHECK: @main(%arg0: tensor<4xf32, #devir.device<"cuda:0">>) -> tensor<4xf32, #devir.device<"cpu">>
func.func @main(%x: !gpu) -> !host {
  %two = arith.constant 2.0 : f64
  %w = "devir.constant"() {value = dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>} : () -> !gpu
  %0 = "devir.mul_tensor"(%x, %two) : (!gpu, f64) -> !gpu
  %1 = "devir.add"(%0, %w) : (!gpu, !gpu) -> tensor<4xf32>
  %2 = "devir.copy"(%1) : (tensor<4xf32>) -> !host
  return %2 : !host
}

// CHECK: "devir.full"(%{{.*}}) : (f64) -> tensor<f32, #devir.device<"cuda:0">>
func.func @rewritten(%x: !gpu, %two: f64) -> !gpu {
  %f = "devir.full"(%two) : (f64) -> tensor<f32, #devir.device<"cuda:0">>
  %0 = "devir.mul"(%x, %f) : (!gpu, tensor<f32, #devir.device<"cuda:0">>) -> !gpu
  return %0 : !gpu
}

// CHECK: @symbolic({{.*}} {devir.name = "x", devir.sizes = ["n", "2*n"]})
// CHECK-SAME: {devir.symbols = {n = {max = 8 : i64, min = 1 : i64}}}
func.func @symbolic(%x: tensor<?x?xf32> {devir.name = "x", devir.sizes = ["n", "2*n"]})
    attributes {devir.symbols = {n = {min = 1, max = 8}}} {
  return
}

// Other spellings of a device are the same type.
// CHECK: @spellings({{.*}}<"cuda:0">>, {{.*}}<"cpu">>)
func.func @spellings(%x: tensor<4xf32, #devir.device<"CUDA:0">>, %y: tensor<4xf32, #devir.device<"cpu:0">>) -> (!gpu, !host) {
  return %x, %y : !gpu, !host
}
