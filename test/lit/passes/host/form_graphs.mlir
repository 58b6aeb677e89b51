// RUN: devir-opt %s --fuse --lower-to-host --plan-memory --form-graphs --form-graphs | devir-opt | FileCheck %s

!t = tensor<8xf32, #devir.device<"cuda:0">>

// The first kernel is given the argument and the last the result, whose addresses change from call to call.
// CHECK-LABEL: @five
// CHECK:       devir_host.launch
// CHECK:       "devir_host.graph"() ({
// CHECK-NEXT:    devir_host.launch
// CHECK-NEXT:    devir_host.launch
// CHECK-NEXT:    devir_host.launch
// CHECK-NEXT:  })
// CHECK:       devir_host.launch
func.func @five(%x: !t) -> !t {
  %0 = "devir.scan"(%x) {dim = 0} : (!t) -> !t
  %1 = "devir.scan"(%0) {dim = 0} : (!t) -> !t
  %2 = "devir.scan"(%1) {dim = 0} : (!t) -> !t
  %3 = "devir.scan"(%2) {dim = 0} : (!t) -> !t
  %4 = "devir.scan"(%3) {dim = 0} : (!t) -> !t
  return %4 : !t
}

// Two launches cost no more than a graph's.
// CHECK-LABEL: @two
// CHECK-NOT:   devir_host.graph
func.func @two(%state: !t {devir.state}) -> (!t {devir.writes = 0}) {
  %0 = "devir.scan"(%state) {dim = 0} : (!t) -> !t
  %1 = "devir.scan"(%0) {dim = 0} : (!t) -> !t
  return %1 : !t
}
