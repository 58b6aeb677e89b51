// RUN: devir-opt %s --gather-on-host=devices=cuda:0 --elide-device-copies | FileCheck %s

!ids = tensor<2xi64, #devir.device<"cuda:0">>
!table = tensor<100xf32, #devir.device<"cuda:0">>
!rows = tensor<2xf32, #devir.device<"cuda:0">>

// CHECK: %[[TABLE:.*]] = "devir.constant"{{.*}}"cpu"
// CHECK-NEXT: %[[ROWS:.*]] = "devir.gather"(%[[TABLE]], %arg0)
// CHECK-NEXT: "devir.copy"(%[[ROWS]]) {devir.reason = "memory_budget for cuda:0 leaves the table
func.func @main(%host: tensor<2xi64, #devir.device<"cpu">>) -> !rows {
  %ids = "devir.copy"(%host) : (tensor<2xi64, #devir.device<"cpu">>) -> !ids
  %table = "devir.constant"() {value = dense<1.0> : tensor<100xf32>} : () -> !table
  %0 = "devir.gather"(%table, %ids) {dim = 0} : (!table, !ids) -> !rows
  return %0 : !rows
}
