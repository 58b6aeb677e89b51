// RUN: devir-opt %s --fuse --lower-to-host --plan-memory | FileCheck %s
// RUN: not devir-opt %s --plan-memory 2>&1 | FileCheck %s --check-prefix=EARLY

!t = tensor<64xf32, #devir.device<"cpu">>

// EARLY: error: there are no buffers yet; run --lower-to-host first

// Three intermediate results take turns in two slots of 256 bytes.
// CHECK: %[[ARENA:.*]] = "devir_host.arena"(%c512
// CHECK: "devir_host.view"(%[[ARENA]], %[[FIRST:c0[_0-9]*]])
// CHECK: "devir_host.view"(%[[ARENA]], %c256
// CHECK: "devir_host.view"(%[[ARENA]], %[[FIRST]])
// CHECK: "devir_host.alloc"
func.func @main(%x: !t) -> !t {
  %0 = "devir.scan"(%x) {dim = 0} : (!t) -> !t
  %1 = "devir.scan"(%0) {dim = 0} : (!t) -> !t
  %2 = "devir.scan"(%1) {dim = 0} : (!t) -> !t
  %3 = "devir.scan"(%2) {dim = 0} : (!t) -> !t
  return %3 : !t
}
