// RUN: devir-opt %s --split-input-file --verify-diagnostics --fuse --lower-to-host

!t = tensor<8x8xi32, #devir.device<"cuda:0">>
func.func @main(%a: !t) -> !t {
  // expected-error @+1 {{'devir.matmul' op has no kernel on cuda:0; run --decompose and --prepare-layouts before --fuse}}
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
  // expected-error @+1 {{needs buffers that are all on one device}}
  "devir_host.launch"(%a, %b, %n, %n, %n, %n) {kernel = @cuda_kernels::@k, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0, 2>} : (!first, !second, index, index, index, index) -> ()
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !gpu
  // expected-error @+1 {{needs the size of each buffer after the buffers}}
  "devir_host.launch"(%a, %n, %n) {kernel = @cuda_kernels::@k, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 2>} : (!gpu, index, index) -> ()
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !gpu
  // expected-error @+1 {{needs a floating-point dtype}}
  "devir_host.library_call"(%a, %a, %a, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n, %n) {routine = "cublas_gemm", options = {dtype = "int32", result_dtype = "int32", transpose_a = false, transpose_b = false}, operandSegmentSizes = array<i32: 1, 2, 3, 13>} : (!gpu, !gpu, !gpu, index, index, index, index, index, index, index, index, index, index, index, index, index, index, index, index) -> ()
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !gpu
  // expected-error @+1 {{needs a buffer on the CPU}}
  %0 = "devir_host.read_scalar"(%a) {dtype = "float32"} : (!gpu) -> f64
  return
}

// -----

!host = memref<?xi8, #devir.device<"cpu">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !host
  // expected-error @+1 {{needs the results (index)}}
  %0 = "devir_host.read_scalar"(%a) {dtype = "int32"} : (!host) -> f64
  return
}

// -----

!host = memref<?xi8, #devir.device<"cpu">>
func.func @main() {
  %n = arith.constant 4 : index
  %a = "devir_host.alloc"(%n) : (index) -> !host
  // expected-error @+1 {{has the unknown dtype 'long'}}
  %0 = "devir_host.read_scalar"(%a) {dtype = "long"} : (!host) -> index
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main(%a: !gpu, %n: index) {
  // expected-error @+1 {{needs the inputs (a, b) for cublas_gemm}}
  "devir_host.library_call"(%a, %n) {routine = "cublas_gemm", options = {}, operandSegmentSizes = array<i32: 1, 0, 1, 0>} : (!gpu, index) -> ()
  return
}

// -----

!gpu = memref<?xi8, #devir.device<"cuda:0">>
func.func @main(%a: !gpu, %n: index) {
  // expected-error @+1 {{has the unknown routine 'gemv'; use one of cublas_gemm}}
  "devir_host.library_call"(%a, %n) {routine = "gemv", options = {}, operandSegmentSizes = array<i32: 1, 0, 1, 0>} : (!gpu, index) -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs the attribute 'type' to be a tensor type, but it is missing}}
  %0 = "devir_host.weight"() {key = "w"} : () -> memref<?xi8, #devir.device<"cpu">>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{has no attribute 'strem'; it takes event, stream}}
  "devir_host.wait"() {event = 0, stream = "cpu", strem = "cuda:0"} : () -> ()
  return
}
