// RUN: devir-opt %s --fuse --lower-to-host --check-faults --check-faults | FileCheck %s

!gpu = tensor<8xf32, #devir.device<"cuda:0">>
!at = tensor<8xi64, #devir.device<"cuda:0">>
!host = tensor<8xf32, #devir.device<"cpu">>
!host_at = tensor<8xi64, #devir.device<"cpu">>

// The host waits for the lookup, and not for the kernel after it.
// CHECK-LABEL: @at_the_end
// CHECK:       faults = [
// CHECK-NEXT:  "devir_host.record"() {event = 0 : i64, stream = "cuda:0"}
// CHECK:       devir_host.launch
// CHECK:       "devir_host.wait"() {event = 0 : i64, stream = "cpu"}
// CHECK-NEXT:  devir_host.check_faults
// CHECK-NEXT:  return
func.func @at_the_end(%x: !gpu, %i: !at) -> (!gpu, !gpu) {
  %0 = "devir.gather"(%x, %i) {dim = 0} : (!gpu, !at) -> !gpu
  %1 = "devir.scan"(%0) {dim = 0} : (!gpu) -> !gpu
  return %0, %1 : !gpu, !gpu
}

// A call that fails leaves its state alone, and nothing after that can fail.
// CHECK-LABEL: @before_the_state_changes
// CHECK:       faults = [
// CHECK-NEXT:  devir_host.record
// CHECK-NEXT:  devir_host.wait
// CHECK-NEXT:  devir_host.check_faults
// CHECK-NEXT:  devir_host.copy
// CHECK-NEXT:  return
func.func @before_the_state_changes(%i: !at, %state: !gpu {devir.state}) -> (!gpu {devir.writes = 1}) {
  %0 = "devir.gather"(%state, %i) {dim = 0} : (!gpu, !at) -> !gpu
  return %0 : !gpu
}

// A kernel on the CPU ends the call itself.
// CHECK-LABEL: @nothing_to_wait_for
// CHECK-NOT:   devir_host.check_faults
func.func @nothing_to_wait_for(%x: !gpu, %y: !host, %i: !host_at) -> (!gpu, !host) {
  %0 = "devir.neg"(%x) : (!gpu) -> !gpu
  %1 = "devir.gather"(%y, %i) {dim = 0} : (!host, !host_at) -> !host
  return %0, %1 : !gpu, !host
}
