// RUN: devir-opt %s --overlap-copies | FileCheck %s
// RUN: devir-opt %s --overlap-copies --overlap-copies | FileCheck %s

!host = memref<?xi8, #devir.device<"cpu">>
!gpu = memref<?xi8, #devir.device<"cuda:0">>
!tensor = tensor<4xf32, #devir.device<"cpu">>

// The argument's upload moves above the CPU's kernel, and the weight's stays below it.
// CHECK:      %[[X:.*]] = "devir_host.to_buffer"
// CHECK-NEXT: %[[PINNED:.*]] = "devir_host.alloc"{{.*}}"cpu"
// CHECK-NEXT: "devir_host.copy"(%[[X]], %[[PINNED]],
// CHECK-NEXT: %[[ON_GPU:.*]] = "devir_host.alloc"{{.*}}"cuda:0"
// CHECK-NEXT: "devir_host.copy"(%[[PINNED]], %[[ON_GPU]],
// CHECK:      kernel = @{{[a-z]*}}_kernels::@first
// CHECK-NEXT: %[[W:.*]] = "devir_host.constant"
// CHECK:      "devir_host.copy"(%[[W]],
// The download starts at once, and its data reaches the result last.
// CHECK:      "devir_host.launch"(%[[Y:[^,]*]],
// CHECK-NEXT: %[[BACK:.*]] = "devir_host.alloc"
// CHECK-NEXT: "devir_host.copy"(%[[Y]], %[[BACK]],
// CHECK-NEXT: kernel = @{{[a-z]*}}_kernels::@second
// CHECK-NEXT: %[[RESULT:.*]] = "devir_host.alloc"
// CHECK-NEXT: "devir_host.copy"(%[[BACK]], %[[RESULT]],
// CHECK-NEXT: "devir_host.to_tensor"(%[[RESULT]],
func.func @main(%argument: !tensor) -> !tensor attributes {devir.lowered} {
  %n = arith.constant 16 : index
  %four = arith.constant 4 : index
  %x = "devir_host.to_buffer"(%argument) : (!tensor) -> !host
  %t = "devir_host.alloc"(%n) : (index) -> !host
  "devir_host.launch"(%t, %four, %four) {kernel = @cpu_kernels::@first, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 2>} : (!host, index, index) -> ()
  %w = "devir_host.constant"() {value = dense<1.0> : tensor<4xf32>} : () -> !host
  %gw = "devir_host.alloc"(%n) : (index) -> !gpu
  "devir_host.copy"(%w, %gw, %n) : (!host, !gpu, index) -> ()
  %gx = "devir_host.alloc"(%n) : (index) -> !gpu
  "devir_host.copy"(%x, %gx, %n) : (!host, !gpu, index) -> ()
  %y = "devir_host.alloc"(%n) : (index) -> !gpu
  "devir_host.launch"(%y, %gx, %gw, %n, %n, %n, %four, %four) {kernel = @cuda_kernels::@k, operandSegmentSizes = array<i32: 1, 2, 3, 0, 0, 2>} : (!gpu, !gpu, !gpu, index, index, index, index, index) -> ()
  "devir_host.launch"(%t, %four, %four) {kernel = @cpu_kernels::@second, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 2>} : (!host, index, index) -> ()
  %r = "devir_host.alloc"(%n) : (index) -> !host
  "devir_host.copy"(%y, %r, %n) : (!gpu, !host, index) -> ()
  %result = "devir_host.to_tensor"(%r, %four) : (!host, index) -> !tensor
  return %result : !tensor
}
