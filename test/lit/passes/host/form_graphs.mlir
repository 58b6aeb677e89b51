// RUN: devir-opt %s --fuse --lower-to-host --overlap-copies --plan-memory --schedule-streams --check-faults --form-graphs --form-graphs \
// RUN:   | devir-opt | grep -v -E "arith|arena|to_buffer|view|alloc|to_tensor" | FileCheck %s

!t = tensor<8xf32, #devir.device<"cuda:0">>
!at = tensor<8xi64, #devir.device<"cuda:0">>
!host = tensor<8xf32, #devir.device<"cpu">>
!host_at = tensor<8xi64, #devir.device<"cpu">>

// The kernels that are given the argument and the result are in the graph too.
// CHECK-LABEL: @all_in_one
// CHECK-NOT:   devir_host.launch
// CHECK:       "devir_host.graph"() ({
// CHECK-NEXT:    devir_host.launch
// CHECK-NEXT:    devir_host.launch
// CHECK-NEXT:  })
// CHECK-NEXT:  return
func.func @all_in_one(%x: !t) -> !t {
  %0 = "devir.scan"(%x) {dim = 0} : (!t) -> !t
  %1 = "devir.scan"(%0) {dim = 0} : (!t) -> !t
  return %1 : !t
}

// CHECK-LABEL: @one_kernel
// CHECK-NOT:   devir_host.graph
func.func @one_kernel(%x: !t) -> !t {
  %0 = "devir.scan"(%x) {dim = 0} : (!t) -> !t
  return %0 : !t
}

// The host looks at the lookup at once, so that the copy to the state joins the other kernels.
// CHECK-LABEL: @early_lookup
// CHECK:       faults = [
// CHECK-NEXT:  devir_host.record
// CHECK-NEXT:  devir_host.wait
// CHECK-NEXT:  devir_host.check_faults
// CHECK-NEXT:  "devir_host.graph"() ({
// CHECK-NEXT:    devir_host.launch
// CHECK-NEXT:    devir_host.copy{{.*}}background = false
// CHECK-NEXT:  })
// CHECK-NEXT:  return
func.func @early_lookup(%i: !at, %state: !t {devir.state}) -> (!t, !t {devir.writes = 1}) {
  %0 = "devir.gather"(%state, %i) {dim = 0} : (!t, !at) -> !t
  %1 = "devir.scan"(%0) {dim = 0} : (!t) -> !t
  return %0, %1 : !t, !t
}

// The host waits for the result anyway, so the lookup does not cut the graph.
// CHECK-LABEL: @from_the_host_and_back
// CHECK:       devir_host.copy
// CHECK-NEXT:  devir_host.copy
// CHECK-NEXT:  "devir_host.graph"() ({
// CHECK-NEXT:    devir_host.copy
// CHECK-NEXT:    devir_host.copy
// CHECK-NEXT:    faults = [
// CHECK-NOT:     devir_host.record
// CHECK:         devir_host.copy
// CHECK-NEXT:  })
// CHECK-NEXT:  devir_host.record
func.func @from_the_host_and_back(%x: !host, %i: !host_at) -> !host {
  %gx = "devir.copy"(%x) : (!host) -> !t
  %gi = "devir.copy"(%i) : (!host_at) -> !at
  %0 = "devir.gather"(%gx, %gi) {dim = 0} : (!t, !at) -> !t
  %1 = "devir.scan"(%0) {dim = 0} : (!t) -> !t
  %2 = "devir.copy"(%1) : (!t) -> !host
  return %2 : !host
}
