// RUN: devir-opt %s --split-input-file --decompose --prepare-layouts --fuse --lower-to-host | devir-opt --split-input-file | FileCheck %s

// A thread takes 16 bytes, and the threads of the grid stride over the result.
// CHECK:      "devir_host.launch"
// CHECK-SAME: kernel = @{{[a-z]*}}_kernels::@k0_exp
// CHECK:      gpu.module @cuda_kernels
// CHECK:      gpu.func @k0_exp
// CHECK:      gpu.grid_dim x
// CHECK:      scf.for
// CHECK:      llvm.load {{.*}}16{{.*}} -> vector<4xf32>
// CHECK:      llvm.call @__nv_expf
!t = tensor<8x64xf32, #devir.device<"cuda:0">>
func.func @main(%x: !t) -> !t {
  %0 = "devir.exp"(%x) : (!t) -> !t
  return %0 : !t
}

// -----

// A long row is summed within each warp, and then through shared memory.
// CHECK:      llvm.mlir.global external @devir_shared
// CHECK:      gpu.func @k0_sum
// CHECK:      llvm.call @llvm.nvvm.shfl.sync.bfly.i32
// CHECK:      gpu.barrier
!rows = tensor<64x4096xf32, #devir.device<"cuda:0">>
!sums = tensor<64xf32, #devir.device<"cuda:0">>
func.func @main(%x: !rows) -> !sums {
  %0 = "devir.sum"(%x) {dims = [1]} : (!rows) -> !sums
  return %0 : !sums
}

// -----

// A small product goes to tensor cores, with the op after it.
// CHECK:      "devir_host.launch"
// CHECK-NOT:  devir_host.launch
// CHECK:      gpu.func @k{{.*}}_matmul
// CHECK:      llvm.call @devir_subroutine_mma_float16
!t = tensor<8x8xf16, #devir.device<"cuda:1">>
func.func @main(%a: !t, %b: !t) -> !t {
  %0 = "devir.matmul"(%a, %b) : (!t, !t) -> !t
  %1 = "devir.neg"(%0) : (!t) -> !t
  return %1 : !t
}

// -----

// cuBLASLt reads a transposed operand where it lies. The operands change places, since it is column-major.
// CHECK:      func.func @main
// CHECK-NOT:  devir_host.launch
// CHECK:      "devir_host.library_call"
// CHECK-SAME: options = {dtype = "float16", result_dtype = "float16", tf32 = false, transpose_a = true, transpose_b = false}, routine = "cublaslt_matmul"
!t = tensor<2048x2048xf16, #devir.device<"cuda:1">>
func.func @main(%a: !t, %b: !t) -> !t {
  %0 = "devir.permute"(%b) {dims = [1, 0]} : (!t) -> !t
  %1 = "devir.matmul"(%a, %0) : (!t, !t) -> !t
  return %1 : !t
}

// -----

// CHECK:      %[[SCALE:.*]] = "devir_host.read_scalar"
// CHECK-NOT:  devir_host.copy
// CHECK:      "devir_host.launch"({{.*}}, %[[SCALE]],
!t = tensor<8xf32, #devir.device<"cuda:0">>
!host = tensor<f32, #devir.device<"cpu">>
!moved = tensor<f32, #devir.device<"cuda:0">>
func.func @main(%x: !t, %scale: !host) -> !t {
  %0 = "devir.copy"(%scale) {devir.by_value} : (!host) -> !moved
  %1 = "devir.mul"(%x, %0) : (!t, !moved) -> !t
  return %1 : !t
}
