// RUN: devir-opt %s --unfuse | FileCheck %s

// CHECK-LABEL: @main
// CHECK-NEXT: %[[NEG:.*]] = "devir.neg"(%arg0)
// CHECK-NEXT: return %[[NEG]]
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    "devir.yield"(%1) : (tensor<4xf32>) -> ()
  }) : () -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
