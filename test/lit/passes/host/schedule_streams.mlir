// RUN: devir-opt %s --schedule-streams --split-input-file --verify-diagnostics | FileCheck %s
// RUN: devir-opt %s --schedule-streams --schedule-streams --split-input-file --verify-diagnostics | FileCheck %s

!host = memref<?xi8, #devir.device<"cpu">>
!gpu = memref<?xi8, #devir.device<"cuda:0">>

// Two weights pass through one slot.
// CHECK:      record"() {event = 0 : i64, stream = "cuda:0"}
// CHECK-NEXT: wait"() {event = 0 : i64, stream = "cuda:0/upload"}
// CHECK-NEXT: devir_host.copy
// CHECK-NEXT: record"() {event = 1 : i64, stream = "cuda:0/upload"}
// CHECK-NEXT: wait"() {event = 1 : i64, stream = "cuda:0"}
// CHECK-NEXT: kernel = @{{[a-z]*}}_kernels::@reads_slot
// CHECK-NEXT: record"() {event = 2 : i64, stream = "cuda:0"}
// CHECK-NEXT: kernel = @{{[a-z]*}}_kernels::@unrelated
// The second upload waits for the slot's reader, but not for the kernel after that.
// CHECK-NEXT: devir_host.view
// CHECK-NEXT: wait"() {event = 2 : i64, stream = "cuda:0/upload"}
// CHECK-NEXT: devir_host.copy
// CHECK-NEXT: record"() {event = 3 : i64, stream = "cuda:0/upload"}
// The call hands the slot back, though nothing reads it.
// CHECK-NEXT: wait"() {event = 3 : i64, stream = "cuda:0"}
// CHECK-NEXT: return
func.func @main() attributes {devir.lowered} {
  %zero = arith.constant 0 : index
  %also_zero = arith.constant 0 : index
  %n = arith.constant 256 : index
  %size = arith.constant 512 : index
  %w = "devir_host.constant"() {value = dense<1.0> : tensor<64xf32>} : () -> !host
  %arena = "devir_host.arena"(%size) : (index) -> !gpu
  %slot = "devir_host.view"(%arena, %zero) : (!gpu, index) -> !gpu
  %y = "devir_host.view"(%arena, %n) : (!gpu, index) -> !gpu
  "devir_host.copy"(%w, %slot, %n) : (!host, !gpu, index) -> ()
  "devir_host.launch"(%y, %slot, %n, %n, %n, %n) {kernel = @cuda_kernels::@reads_slot, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0, 2>} : (!gpu, !gpu, index, index, index, index) -> ()
  "devir_host.launch"(%y, %n, %n, %n) {kernel = @cuda_kernels::@unrelated, operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 2>} : (!gpu, index, index, index) -> ()
  %again = "devir_host.view"(%arena, %also_zero) : (!gpu, index) -> !gpu
  "devir_host.copy"(%w, %again, %n) : (!host, !gpu, index) -> ()
  return
}

// -----

func.func @main() attributes {devir.lowered} {
  // expected-error @below {{has the unknown stream 'cuda:0/copy'}}
  "devir_host.wait"() {event = 0, stream = "cuda:0/copy"} : () -> ()
  return
}

// -----

func.func @main() attributes {devir.lowered} {
  // expected-error @below {{needs a GPU's stream}}
  "devir_host.record"() {event = 0, stream = "cpu"} : () -> ()
  return
}

// -----

// expected-error @below {{there are no buffers yet}}
func.func @main() {
  return
}
