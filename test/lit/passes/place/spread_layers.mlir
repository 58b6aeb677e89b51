// RUN: devir-opt %s --spread-layers=rooms=cuda:0=64,cuda:1=32 | FileCheck %s

!t = tensor<8xf32>

// CHECK: "devir.mul"{{.*}} -> tensor<8xf32, #devir.device<"cuda:0">>
// CHECK: "devir.add"{{.*}} -> tensor<8xf32, #devir.device<"cuda:0">>
// CHECK: "devir.neg"{{.*}} -> tensor<8xf32>
// CHECK: "devir.sub"{{.*}} -> tensor<8xf32, #devir.device<"cuda:1">>
func.func @main(%x: !t) -> !t {
  %a = "devir.constant"() {value = dense<1.0> : !t} : () -> !t
  %b = "devir.constant"() {value = dense<2.0> : !t} : () -> !t
  %c = "devir.constant"() {value = dense<3.0> : !t} : () -> !t
  %0 = "devir.mul"(%x, %a) : (!t, !t) -> !t
  %1 = "devir.add"(%0, %b) : (!t, !t) -> !t
  %2 = "devir.neg"(%1) : (!t) -> !t
  %3 = "devir.sub"(%2, %c) : (!t, !t) -> !t
  %4 = "devir.copy"(%3) : (!t) -> !t
  return %4 : !t
}
