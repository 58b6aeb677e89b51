// RUN: devir-opt %s --decompose --split-input-file --verify-diagnostics | FileCheck %s

!t = tensor<4x8xf32, #devir.device<"cpu">>

// CHECK-LABEL: @main
// CHECK: devir.amax
// CHECK: devir.exp
// CHECK: devir.sum
// CHECK: devir.attention
func.func @main(%x: !t) -> !t {
  %0 = "devir.softmax"(%x) {dim = 1} : (!t) -> !t
  %1 = "devir.attention"(%0, %x, %x) {scale = 1.0} : (!t, !t, !t) -> !t
  return %1 : !t
}

// -----

func.func @open(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{op has no definite device; run --resolve-default-device and --assign-devices first}}
  %0 = "devir.softmax"(%x) {dim = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
