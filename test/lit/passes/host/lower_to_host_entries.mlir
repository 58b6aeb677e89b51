// RUN: devir-opt %s --fuse --schedule-kernels --lower-to-host | FileCheck %s

!cpu = tensor<8xf32, #devir.device<"cpu">>
!gpu = tensor<8xf32, #devir.device<"cuda:0">>

// Public functions share the kernel modules, and the kernels that are equal.
// CHECK-LABEL: @first
// CHECK: kernel = @cpu_kernels::@[[CPU:k[0-9a-z_]+]]
// CHECK: kernel = @cuda_kernels::@[[GPU:k[0-9a-z_]+]]
// CHECK: @second
// CHECK: kernel = @cpu_kernels::@[[CPU]]{{[,}]}}
// CHECK: kernel = @cuda_kernels::@[[GPU]]{{[,}]}}
// CHECK: module @cpu_kernels
// CHECK: gpu.module @cuda_kernels
// CHECK: gpu.func
// CHECK-NOT: gpu.func
func.func @first(%x: !cpu, %y: !gpu) -> (!cpu, !gpu) {
  %0 = "devir.neg"(%x) : (!cpu) -> !cpu
  %1 = "devir.neg"(%y) : (!gpu) -> !gpu
  return %0, %1 : !cpu, !gpu
}

func.func @second(%x: !cpu, %y: !gpu) -> (!cpu, !gpu) {
  %0 = "devir.neg"(%x) : (!cpu) -> !cpu
  %1 = "devir.neg"(%y) : (!gpu) -> !gpu
  return %0, %1 : !cpu, !gpu
}
