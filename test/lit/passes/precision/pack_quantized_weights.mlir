// RUN: %python %S/Inputs/weights.py %t.safetensors
// RUN: devir-opt %s --weights %t.safetensors --pack-quantized-weights | FileCheck %s

// CHECK-NOT: devir.cast
// CHECK: %[[W:.*]] = "devir.weight"() {key = "codes#int4"} : () -> tensor<8x9xi32>
// CHECK-NEXT: "devir.quantized_matmul"(%arg0, %[[W]]) {bits = 4 : i64, group = 64 : i64, rounds_input = false
func.func @main(%x: tensor<2x64xf32>) -> tensor<2x8xf32> {
  %codes = "devir.weight"() {key = "codes"} : () -> tensor<64x8xi8>
  %w = "devir.cast"(%codes) : (tensor<64x8xi8>) -> tensor<64x8xf32>
  %y = "devir.matmul"(%x, %w) : (tensor<2x64xf32>, tensor<64x8xf32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}
