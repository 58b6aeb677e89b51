// RUN: devir-opt %s --prepare-layouts --simplify | FileCheck %s

!x = tensor<?x3xf32, #devir.device<"cpu">>
!w = tensor<3x20xf32, #devir.device<"cpu">>
!y = tensor<?x20xf32, #devir.device<"cpu">>

// CHECK-LABEL: @a_constant_is_packed_once
// CHECK: %[[PANELS:.*]] = "devir.constant"{{.*}} -> tensor<3x3x8xf32
// CHECK: "devir.packed_matmul"(%arg0, %[[PANELS]]) {columns = 20
func.func @a_constant_is_packed_once(%x: !x) -> !y attributes {devir.cpu = "x86-64-v2"} {
  %w = "devir.constant"() {value = dense<1.0> : tensor<3x20xf32>} : () -> !w
  %0 = "devir.matmul"(%x, %w) : (!x, !w) -> !y
  return %0 : !y
}
