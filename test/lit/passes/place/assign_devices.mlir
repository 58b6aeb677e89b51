// RUN: devir-opt %s --assign-devices | FileCheck %s --check-prefixes=CHECK,BYTES
// RUN: devir-opt %s --assign-devices="objective=time devices=cpu,cuda:0" | FileCheck %s --check-prefixes=CHECK,TIME
// RUN: not devir-opt %s --assign-devices=objective=speed 2>&1 | FileCheck %s --check-prefix=BAD

// BAD: must be bytes or time, not 'speed'

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
!open = tensor<4xf32>

// CHECK-LABEL: @beside_the_operands
func.func @beside_the_operands(%x: !gpu) -> !host {
  // CHECK: "devir.iota"{{.*}} -> {{.*}}"cuda:0"
  // CHECK: "devir.add"{{.*}} -> {{.*}}"cuda:0"
  // CHECK: "devir.neg"{{.*}} -> {{.*}}"cuda:0"
  %i = "devir.iota"() : () -> !open
  %0 = "devir.add"(%x, %i) : (!gpu, !open) -> !open
  %1 = "devir.neg"(%0) : (!open) -> !gpu
  %2 = "devir.copy"(%1) : (!gpu) -> !host
  return %2 : !host
}

!wide_host = tensor<1000000xf32, #devir.device<"cpu">>
!one_gpu = tensor<1xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @the_small_operand_moves
func.func @the_small_operand_moves(%x: !one_gpu, %y: !wide_host) -> !wide_host {
  // CHECK: "devir.add"{{.*}} -> {{.*}}"cpu"
  %0 = "devir.add"(%x, %y) : (!one_gpu, !wide_host) -> tensor<1000000xf32>
  %1 = "devir.copy"(%0) : (tensor<1000000xf32>) -> !wide_host
  return %1 : !wide_host
}

!matrix = tensor<2048x2048xf32>

// CHECK-LABEL: @worth_the_copies
func.func @worth_the_copies(%x: !matrix) -> !matrix {
  // BYTES: "devir.matmul"{{.*}} -> {{.*}}"cpu"
  // TIME: "devir.matmul"{{.*}} -> {{.*}}"cuda:0"
  %0 = "devir.matmul"(%x, %x) : (!matrix, !matrix) -> !matrix
  return %0 : !matrix
}

!any_gpu = tensor<?xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @other_dialects
func.func @other_dialects(%x: !any_gpu, %y: !host, %z: tensor<?xcomplex<f32>>, %f: f32) -> !any_gpu {
  // CHECK: "devir.neg"{{.*}} -> {{.*}}"cuda:0"
  %0 = "devir.neg"(%x) : (!any_gpu) -> tensor<?xf32>
  %1 = "devir.add"(%0, %x) : (tensor<?xf32>, !any_gpu) -> !any_gpu
  %2 = arith.addf %1, %x : !any_gpu
  return %2 : !any_gpu
}

// CHECK-LABEL: @overwritten_state
// BYTES-SAME: %arg2: tensor<4xf32, #devir.device<"cuda:0">>
func.func @overwritten_state(%x: !gpu, %y: !host, %last: !open {devir.state}) -> (!open {devir.writes = 2}) {
  %0 = "devir.neg"(%x) : (!gpu) -> !open
  return %0 : !open
}
