// RUN: devir-opt %s --inline | FileCheck %s

!t = tensor<4xf32>

// CHECK-NOT: @negate
func.func private @negate(%x: !t) -> !t {
  %0 = "devir.neg"(%x) : (!t) -> !t
  %1 = call @external(%0) : (!t) -> !t
  return %1 : !t
}
func.func private @external(!t) -> !t
func.func private @marked(%x: !t) -> !t attributes {no_inline} {
  %0 = "devir.exp"(%x) : (!t) -> !t
  return %0 : !t
}
func.func private @recursive(%x: !t) -> !t {
  %0 = "devir.exp"(%x) : (!t) -> !t
  %1 = call @recursive(%0) : (!t) -> !t
  return %1 : !t
}

// CHECK-LABEL: @main
// CHECK-NEXT: "devir.neg"(%arg0)
// CHECK-NEXT: call @external
// CHECK-NEXT: call @marked
// CHECK-NEXT: call @recursive
func.func @main(%x: !t) -> !t {
  %0 = call @negate(%x) : (!t) -> !t
  %1 = call @marked(%0) : (!t) -> !t
  %2 = call @recursive(%1) : (!t) -> !t
  return %2 : !t
}
