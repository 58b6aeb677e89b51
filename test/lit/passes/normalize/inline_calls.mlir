// RUN: devir-opt %s --inline-calls --split-input-file --verify-diagnostics | FileCheck %s

!t = tensor<4xf32>

// CHECK-NOT: @pair
func.func private @pair(%x: !t, %y: !t) -> (!t, !t) {
  %0 = call @negate(%x) : (!t) -> !t
  return %y, %0 : !t, !t
}

// A public function stays.
// CHECK: func.func @negate
func.func @negate(%x: !t) -> !t {
  %0 = "devir.neg"(%x) : (!t) -> !t
  return %0 : !t
}

// CHECK-LABEL: @main
func.func @main(%a: !t, %b: !t) -> (!t, !t) {
  // CHECK-NEXT: %[[A:.*]] = "devir.neg"(%arg0)
  // CHECK-NEXT: %[[B:.*]] = "devir.neg"(%arg1)
  // CHECK-NEXT: return %[[A]], %[[B]]
  %0:2 = call @pair(%a, %b) : (!t, !t) -> (!t, !t)
  %1:2 = call @pair(%0#0, %0#1) : (!t, !t) -> (!t, !t)
  return %1#0, %1#1 : !t, !t
}

// -----

func.func @main() {
  // expected-error@+1 {{cannot inline the recursion @main -> @a -> @b -> @main; unroll it}}
  call @a() : () -> ()
  return
}
func.func @a() {
  call @b() : () -> ()
  return
}
func.func @b() {
  call @main() : () -> ()
  return
}

// -----

func.func private @elsewhere()
func.func @main() {
  // expected-error@+1 {{cannot inline @elsewhere, which has no body}}
  call @elsewhere() : () -> ()
  return
}

// -----

func.func private @jumps() {
  cf.br ^end
^end:
  return
}
func.func @main() {
  // expected-error@+1 {{cannot inline @jumps, which has branches}}
  call @jumps() : () -> ()
  return
}
