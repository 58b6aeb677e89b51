// RUN: devir-opt %s --split-input-file --verify-diagnostics --fuse --lower-to-host

!t = tensor<8x8xi32, #devir.device<"cuda:0">>
func.func @main(%a: !t) -> !t {
  // expected-error @+1 {{'devir.matmul' op has no CUDA kernel; run --decompose and --prepare-layouts before --fuse}}
  %0 = "devir.matmul"(%a, %a) : (!t, !t) -> !t
  return %0 : !t
}

// -----

!first = memref<?xi8, #devir.device<"cuda:0">>
!second = memref<?xi8, #devir.device<"cuda:1">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !first
  %b = "devir_host.alloc"(%n) : (index) -> !second
  // expected-error @+1 {{needs buffers that are all on one GPU}}
  "devir_host.gpu_launch"(%n, %a, %b, %n, %n) {kernel = "k", threads = 256, operandSegmentSizes = array<i32: 1, 2, 2, 0>} : (index, !first, !second, index, index) -> ()
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !gpu
  // expected-error @+1 {{needs the size of each buffer after the buffers}}
  "devir_host.gpu_launch"(%n, %a) {kernel = "k", threads = 256, operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (index, !gpu) -> ()
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !gpu
  // expected-error @+1 {{needs a floating-point dtype}}
  "devir_host.gemm"(%n, %n, %n, %n, %a, %n, %n, %n, %n, %a, %n, %n, %n, %n, %a, %n, %n, %n, %n) {dtype = "int32", transpose_a = false, transpose_b = false} : (index, index, index, index, !gpu, index, index, index, index, !gpu, index, index, index, index, !gpu, index, index, index, index) -> ()
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !gpu
  // expected-error @+1 {{needs a buffer on the CPU}}
  %0 = "devir_host.read_float"(%a) {dtype = "float32"} : (!gpu) -> f64
  return
}

// -----

!host = memref<?xi8, #devir.device<"cpu">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !host
  // expected-error @+1 {{cannot read int32}}
  %0 = "devir_host.read_float"(%a) {dtype = "int32"} : (!host) -> f64
  return
}

// -----

!host = memref<?xi8, #devir.device<"cpu">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !host
  // expected-error @+1 {{has the unknown dtype 'long'}}
  %0 = "devir_host.read_integer"(%a) {dtype = "long"} : (!host) -> index
  return
}
