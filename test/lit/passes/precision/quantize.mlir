// RUN: %python %S/Inputs/weights.py %t.safetensors
// RUN: devir-opt %s --weights %t.safetensors --quantize='precisions=w=int8' | FileCheck %s

// CHECK: %[[W:.*]] = "devir.weight"() {key = "w#int8"} : () -> tensor<8x17xi32>
// CHECK: %[[SCALED:.*]] = "devir.mul"(%arg0,
// CHECK-NEXT: "devir.quantized_matmul"(%[[SCALED]], %[[W]]) {bits = 8 : i64, group = 64 : i64, rounds_input = true
func.func @main(%x: tensor<2x64xf32>) -> tensor<2x8xf32> {
  %w = "devir.weight"() {key = "w"} : () -> tensor<64x8xf32>
  %y = "devir.matmul"(%x, %w) : (tensor<2x64xf32>, tensor<64x8xf32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}
