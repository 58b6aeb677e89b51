// RUN: devir-opt %s --overlap-copies | FileCheck %s
// RUN: devir-opt %s --overlap-copies --overlap-copies | FileCheck %s

!host = memref<?xi8, #devir.device<"cpu">>
!gpu = memref<?xi8, #devir.device<"cuda:0">>
!tensor = tensor<4xf32, #devir.device<"cpu">>

// The argument's upload moves above the CPU's kernel, and the weight's stays below it.
// CHECK:      %[[X:.*]] = "devir_host.import"
// CHECK-NEXT: %[[PINNED:.*]] = "devir_host.alloc"{{.*}}"cpu"
// CHECK-NEXT: "devir_host.copy"(%[[X]], %[[PINNED]],
// CHECK-NEXT: %[[ON_GPU:.*]] = "devir_host.alloc"{{.*}}"cuda:0"
// CHECK-NEXT: "devir_host.copy"(%[[PINNED]], %[[ON_GPU]],
// CHECK:      kernel = "first"
// CHECK-NEXT: %[[W:.*]] = "devir_host.constant"
// CHECK:      "devir_host.copy"(%[[W]],
// The download starts at once, and its data reaches the result last.
// CHECK:      "devir_host.gpu_launch"(%{{[^,]*}}, %[[Y:[^,]*]],
// CHECK-NEXT: %[[BACK:.*]] = "devir_host.alloc"
// CHECK-NEXT: "devir_host.copy"(%[[Y]], %[[BACK]],
// CHECK-NEXT: kernel = "second"
// CHECK-NEXT: %[[RESULT:.*]] = "devir_host.alloc"
// CHECK-NEXT: "devir_host.copy"(%[[BACK]], %[[RESULT]],
// CHECK-NEXT: "devir_host.export"(%[[RESULT]],
func.func @main(%argument: !tensor) -> !tensor attributes {devir.lowered} {
  %n = arith.constant 16 : index
  %four = arith.constant 4 : index
  %x = "devir_host.import"(%argument) : (!tensor) -> !host
  %t = "devir_host.alloc"(%n) : (index) -> !host
  "devir_host.launch"(%four, %four, %t) {kernel = "first", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (index, index, !host) -> ()
  %w = "devir_host.constant"() {value = dense<1.0> : tensor<4xf32>} : () -> !host
  %gw = "devir_host.alloc"(%n) : (index) -> !gpu
  "devir_host.copy"(%w, %gw, %n) : (!host, !gpu, index) -> ()
  %gx = "devir_host.alloc"(%n) : (index) -> !gpu
  "devir_host.copy"(%x, %gx, %n) : (!host, !gpu, index) -> ()
  %y = "devir_host.alloc"(%n) : (index) -> !gpu
  "devir_host.gpu_launch"(%four, %y, %gx, %gw, %n, %n, %n) {kernel = "k", threads = 32, operandSegmentSizes = array<i32: 1, 3, 3, 0>} : (index, !gpu, !gpu, !gpu, index, index, index) -> ()
  "devir_host.launch"(%four, %four, %t) {kernel = "second", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (index, index, !host) -> ()
  %r = "devir_host.alloc"(%n) : (index) -> !host
  "devir_host.copy"(%y, %r, %n) : (!gpu, !host, index) -> ()
  %result = "devir_host.export"(%r, %four) : (!host, index) -> !tensor
  return %result : !tensor
}
