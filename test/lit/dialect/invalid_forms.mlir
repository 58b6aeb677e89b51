// Wrong operands, results and attributes, whatever the op.
// RUN: devir-opt %s --split-input-file --verify-diagnostics

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{'devir.add' op takes 2 inputs, but has 1}}
  %0 = "devir.add"(%a) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{has one result, not 0}}
  "devir.neg"(%a) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: f64) {
  // expected-error@+1 {{takes tensors, but has a scalar input; make a tensor of it with devir.full}}
  %0 = "devir.add"(%a, %b) : (tensor<4xf32>, f64) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{has the result type float32[5], but its inputs give float32[4]}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{has the result type float32[], but its inputs give float32[4]}}
  %0 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4xi32>, %b: f64) {
  // expected-error@+1 {{has the result type int32[4], but its inputs give float32[4]}}
  %0 = "devir.mul_tensor"(%a, %b) : (tensor<4xi32>, f64) -> tensor<4xi32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{has no attribute 'keepdims'; it takes dims, keepdim}}
  %0 = "devir.sum"(%a) {dims = [0], keepdims = true} : (tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs the attribute 'dim' to be an integer, but it is missing}}
  %0 = "devir.softmax"(%a) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs the attribute 'eps' to be a float, but it is 1 : i64}}
  %0 = "devir.layer_norm"(%a) {dims = [0], eps = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs a list of integers, but got [5.0}}
  %0 = "devir.flip"(%a) {dims = [0.5]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs an integer of at most 64 bits, but got 18446744073709551616 : i128}}
  %0 = "devir.softmax"(%a) {dim = 18446744073709551616 : i128} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{cannot take a location, or data of an unsupported type, as an attribute}}
  %0 = "devir.flip"(%a) {dims = [loc(unknown)]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs an index operand for each ? in its result type}}
  %0 = "devir.reshape"(%a) : (tensor<4xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs 'start' as an integer attribute or as an index operand}}
  %0 = "devir.slice"(%a) {dim = 0, length = 4} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: index) {
  // expected-error@+1 {{needs the operands (tensor)}}
  %0 = "devir.dim"(%a) {dim = 0} : (index) -> index
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs the results (index)}}
  %0 = "devir.dim"(%a) {dim = 0} : (tensor<4xf32>) -> i64
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{dimension 1 is out of range for a tensor of rank 1}}
  %0 = "devir.dim"(%a) {dim = 1} : (tensor<4xf32>) -> index
  return
}

// -----

func.func @main(%a: i1) {
  // expected-error@+1 {{needs one index operand after the condition for each {} in its message}}
  "devir.check"(%a) {message = "{} is odd"} : (i1) -> ()
  return
}

// -----

func.func @main() {
  // expected-error@+1 {{needs one block without arguments, which yields the result of its last op}}
  %0 = "devir.fused"() ({}) : () -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error@+1 {{needs the result types that its body yields}}
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%a) : (tensor<4xf32>) -> tensor<4xf32>
    "devir.yield"(%1) : (tensor<4xf32>) -> ()
  }) : () -> tensor<4xi32>
  return
}

// -----

func.func @main(%a: memref<?xi8, #devir.device<"cpu">>, %b: tensor<4xf32>, %c: index) {
  // expected-error@+1 {{needs the operands (buffer, buffer, index)}}
  "devir_host.copy"(%a, %b, %c) : (memref<?xi8, #devir.device<"cpu">>, tensor<4xf32>, index) -> ()
  return
}
