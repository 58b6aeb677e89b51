// RUN: devir-opt %s --merge-products | FileCheck %s

!x = tensor<?x2xf32, #devir.device<"cpu">>
!w = tensor<2x2xf32, #devir.device<"cpu">>
!b = tensor<2xf32, #devir.device<"cpu">>

// The product without a bias gets one that changes nothing, not even the sign of a zero.
// CHECK-LABEL: @weights_and_biases_are_joined
// CHECK:      dense<{{\[\[}}1.0{{.*}}, 1.0{{.*}}, 2.0{{.*}}, 2.0{{.*}}> : tensor<2x4xf32>
// CHECK-NEXT: devir.matmul
// CHECK-NEXT: dense<[5.0{{.*}}, 5.0{{.*}}, -0.0{{.*}}, -0.0{{.*}}]>
// CHECK-NEXT: %[[BOTH:.*]] = "devir.add"
// CHECK-NEXT: "devir.slice"(%[[BOTH]])
// CHECK-NEXT: "devir.slice"(%[[BOTH]])
// CHECK-NEXT: return
func.func @weights_and_biases_are_joined(%x: !x) -> (!x, !x) {
  %wq = "devir.constant"() {value = dense<1.0> : tensor<2x2xf32>} : () -> !w
  %q = "devir.matmul"(%x, %wq) : (!x, !w) -> !x
  %bias = "devir.constant"() {value = dense<5.0> : tensor<2xf32>} : () -> !b
  %biased = "devir.add"(%q, %bias) : (!x, !b) -> !x
  %wk = "devir.constant"() {value = dense<2.0> : tensor<2x2xf32>} : () -> !w
  %k = "devir.matmul"(%x, %wk) : (!x, !w) -> !x
  return %biased, %k : !x, !x
}

// CHECK-LABEL: @a_gate_joins_its_products
// CHECK:      devir.matmul
// CHECK-NOT:  devir.matmul
// CHECK:      return
func.func @a_gate_joins_its_products(%x: !x) -> !x {
  %wg = "devir.constant"() {value = dense<1.0> : tensor<2x2xf32>} : () -> !w
  %wu = "devir.constant"() {value = dense<2.0> : tensor<2x2xf32>} : () -> !w
  %gate = "devir.matmul"(%x, %wg) : (!x, !w) -> !x
  %open = "devir.tanh"(%gate) : (!x) -> !x
  %up = "devir.matmul"(%x, %wu) : (!x, !w) -> !x
  %y = "devir.mul"(%open, %up) : (!x, !x) -> !x
  return %y : !x
}

// CHECK-LABEL: @an_epilogue_is_not_lost
// CHECK-COUNT-2: devir.matmul
func.func @an_epilogue_is_not_lost(%x: !x) -> (!x, !x) {
  %wa = "devir.constant"() {value = dense<1.0> : tensor<2x2xf32>} : () -> !w
  %wb = "devir.constant"() {value = dense<2.0> : tensor<2x2xf32>} : () -> !w
  %a = "devir.matmul"(%x, %wa) : (!x, !w) -> !x
  %b = "devir.matmul"(%x, %wb) : (!x, !w) -> !x
  %y = "devir.tanh"(%a) : (!x) -> !x
  return %y, %b : !x, !x
}

// CHECK-LABEL: @arguments_are_not_copied
// CHECK-COUNT-2: devir.matmul
func.func @arguments_are_not_copied(%x: !x, %wa: !w, %wb: !w) -> (!x, !x) {
  %a = "devir.matmul"(%x, %wa) : (!x, !w) -> !x
  %b = "devir.matmul"(%x, %wb) : (!x, !w) -> !x
  return %a, %b : !x, !x
}
