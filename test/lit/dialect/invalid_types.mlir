// Types that no devir op accepts.
// RUN: devir-opt %s --split-input-file --verify-diagnostics

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{unknown device 'tpu'; use 'cpu', 'cuda' or 'cuda:N'}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<4xf32, #devir.device<"tpu">>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{device ordinal 128 is not valid; use an integer from 0 to 127}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<4xf32, #devir.device<"cuda:128">>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{device ordinal -1 is not valid}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<4xf32, #devir.device<"cuda:-1">>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{there is no device 'cpu:1'}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<4xf32, #devir.device<"cpu:1">>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{is not a device; write it as #devir.device<"cuda:0">}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<4xf32, #devir.device<0>>
  return
}

// -----

func.func @main(%a: tensor<4xf32, "cpu">) {
  // expected-error@+1 {{"cpu" is not a device}}
  %0 = "devir.neg"(%a) : (tensor<4xf32, "cpu">) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xui16>) {
  // expected-error@+1 {{element type ui16 is not supported; use one of i1, ui8}}
  %0 = "devir.neg"(%a) : (tensor<4xui16>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: f32) {
  // expected-error@+1 {{type f32 is not supported; use a ranked tensor, or one of i1, i64, index, f64}}
  %0 = "devir.mul_tensor"(%a, %b) : (tensor<4xf32>, f32) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs a ranked tensor as its result, not tensor<*xf32>}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @main(%a: memref<?xi8, #devir.device<"cpu">>) {
  // expected-error@+1 {{takes tensors, but has the buffer}}
  %0 = "devir.neg"(%a) : (memref<?xi8, #devir.device<"cpu">>) -> tensor<?xi8>
  return
}

// -----

func.func @main(%a: tensor<f32>) {
  // expected-error@+1 {{is too large; a tensor holds at most 2**48 bytes}}
  %0 = "devir.broadcast"(%a) : (tensor<f32>) -> tensor<0x100000000x100000000xf32>
  return
}

// -----

func.func @main(%a: tensor<1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1xf32>, %b: tensor<1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1xi64>) {
  // expected-error@+1 {{a tensor cannot have 65 dimensions; use at most 64}}
  %0 = "devir.gather"(%a, %b) : (tensor<1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1xf32>, tensor<1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1xi64>) -> tensor<4xf32>
  return
}
