// Each op's own type rule.
// RUN: devir-opt %s --split-input-file --verify-diagnostics

func.func @main(%a: tensor<4xf32>, %b: tensor<2x3xf32>) {
  // expected-error@+1 {{cannot broadcast [4] with [2, 3]: sizes in dimension 1 must agree, but they are 4 and 3}}
  %0 = "devir.add"(%a, %b) : (tensor<4xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<4xi1>, %b: tensor<4xi1>) {
  // expected-error@+1 {{is defined on integer and floating-point types, but its inputs give bool}}
  %0 = "devir.sub"(%a, %b) : (tensor<4xi1>, tensor<4xi1>) -> tensor<4xi1>
  return
}

// -----

func.func @main(%a: f64, %b: f64) {
  // expected-error@+1 {{needs at least one tensor input}}
  %0 = "devir.mul_tensor"(%a, %b) : (f64, f64) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4xi32>, %b: tensor<4xf32>, %c: tensor<4xf32>) {
  // expected-error@+1 {{needs a bool condition, but it is int32}}
  %0 = "devir.where"(%a, %b, %c) : (tensor<4xi32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error@+1 {{needs its value as dense<...>}}
  %0 = "devir.constant"() {value = dense_resource<blob> : tensor<4xf32>} : () -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: index) {
  // expected-error@+1 {{needs a static shape}}
  %0 = "devir.weight"(%a) {key = "w"} : (index) -> tensor<?xf32>
  return
}

// -----

func.func @main(%a: tensor<f32>) {
  // expected-error@+1 {{takes a scalar, but has a tensor; use devir.broadcast}}
  %0 = "devir.full"(%a) : (tensor<f32>) -> tensor<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error@+1 {{dimension 0 is out of range for a tensor of rank 0; it has none}}
  %0 = "devir.iota"() : () -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error@+1 {{needs integer indices, but they are float32}}
  %0 = "devir.gather"(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>, %b: tensor<4xf32>) {
  // expected-error@+1 {{needs inputs of rank 2 or more, but one is float32[4]}}
  %0 = "devir.matmul"(%a, %b) : (tensor<2x3xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x2xi1>, %b: tensor<2x2xi1>) {
  // expected-error@+1 {{cannot multiply bool matrices}}
  %0 = "devir.matmul"(%a, %b) : (tensor<2x2xi1>, tensor<2x2xi1>) -> tensor<2x2xi1>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>) {
  // expected-error@+1 {{the inner sizes must agree, but they are 3 and 2}}
  %0 = "devir.matmul"(%a, %b) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xi32>) {
  // expected-error@+1 {{needs inputs of one dtype, but they are float32 and int32}}
  %0 = "devir.concat"(%a, %b) {dim = 0} : (tensor<4xf32>, tensor<4xi32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<2x3xf32>) {
  // expected-error@+1 {{needs inputs of one rank, but they have ranks 1 and 2}}
  %0 = "devir.concat"(%a, %b) {dim = 0} : (tensor<4xf32>, tensor<2x3xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>, %b: tensor<2x4xf32>) {
  // expected-error@+1 {{the sizes of dimension 1 must agree, but they are 3 and 4}}
  %0 = "devir.concat"(%a, %b) {dim = 0} : (tensor<2x3xf32>, tensor<2x4xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>, %b: tensor<1x3x?xf32>) {
  // expected-error@+1 {{needs panels of a static width}}
  %0 = "devir.packed_matmul"(%a, %b) {columns = 3} : (tensor<2x3xf32>, tensor<1x3x?xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>, %b: tensor<1x3x4xf32>) {
  // expected-error@+1 {{it takes 5 columns, but the panels hold 4}}
  %0 = "devir.packed_matmul"(%a, %b) {columns = 5} : (tensor<2x3xf32>, tensor<1x3x4xf32>) -> tensor<2x5xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %c: tensor<2x3xf32>, %d: tensor<4xi1>) {
  // expected-error@+1 {{cannot broadcast [4] to [2, 2]}}
  %0 = "devir.attention"(%a, %b, %c, %d) {scale = 1.0} : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<4xi1>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<4xi32>) {
  // expected-error@+1 {{needs a floating-point input, but it is int32}}
  %0 = "devir.softmax"(%a) {dim = 0} : (tensor<4xi32>) -> tensor<4xi32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>) {
  // expected-error@+1 {{dimension -1 is out of range for a tensor of rank 2; use one from 0 to 1}}
  %0 = "devir.softmax"(%a) {dim = -1} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{dimensions [0, 0] repeat one}}
  %0 = "devir.sum"(%a) {dims = [0, 0]} : (tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<0xf32>) {
  // expected-error@+1 {{dimension 0 must have at least 1 element, but it has 0}}
  %0 = "devir.amax"(%a) {dims = [0]} : (tensor<0xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>) {
  // expected-error@+1 {{cannot reshape [2, 3] to [4]: the element counts must agree, but they are 6 and 4}}
  %0 = "devir.reshape"(%a) : (tensor<2x3xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>) {
  // expected-error@+1 {{needs dims to name each of the input's 2 dimensions once, not [1]}}
  %0 = "devir.permute"(%a) {dims = [1]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>) {
  // expected-error@+1 {{cannot broadcast [2, 3] to [4]: the rank cannot fall}}
  %0 = "devir.broadcast"(%a) : (tensor<2x3xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{sizes other than 1 must agree, but they are 4 and 3}}
  %0 = "devir.broadcast"(%a) : (tensor<4xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs a positive step, not 0}}
  %0 = "devir.slice"(%a) {dim = 0, start = 0, length = 4, step = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{the start must be at least 0, but it is -1}}
  %0 = "devir.slice"(%a) {dim = 0, start = -1, length = 4} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{the slice needs 5 elements in dimension 0, but there are 4}}
  %0 = "devir.slice"(%a) {dim = 0, start = 1, length = 4} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{a size must be at least 0, but it is -1}}
  %0 = "devir.slice"(%a) {dim = 0, start = 0, length = -1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}
