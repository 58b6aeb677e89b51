// What a function says of its arguments.
// RUN: devir-opt %s --split-input-file --verify-diagnostics

// expected-error@+1 {{unknown device 'gpu'}}
func.func @main(%x: tensor<4xf32, #devir.device<"gpu">>) {
  return
}

// -----

// expected-error@+1 {{an argument has no attribute 'devir.size'; it takes devir.name, devir.sizes}}
func.func @main(%x: tensor<?xf32> {devir.size = ["n"]}) {
  return
}

// -----

// expected-error@+1 {{'devir.name' must be a string, but it is 1}}
func.func @main(%x: f64 {devir.name = 1}) {
  return
}

// -----

// expected-error@+1 {{2 arguments have the name 'x'}}
func.func @main(%x: f64 {devir.name = "x"}, %y: f64 {devir.name = "x"}) {
  return
}

// -----

// expected-error@+1 {{cannot take a location}}
func.func @main(%x: f64 {devir.name = loc("x")}) {
  return
}

// -----

// expected-error@+1 {{'devir.sizes' must be a list}}
func.func @main(%x: tensor<?xf32> {devir.sizes = "n"}) {
  return
}

// -----

// expected-error@+1 {{devir.sizes of argument 0 needs a string for each of its 1 dimensions}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["n", "m"]}) {
  return
}

// -----

// expected-error@+1 {{devir.sizes of argument 0 is [n], but it is float32[4]}}
func.func @main(%x: tensor<4xf32> {devir.sizes = ["n"]}) {
  return
}

// -----

// expected-error@+1 {{'n ** 2' is not a size}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["n ** 2"]}) {
  return
}

// -----

// expected-error@+1 {{a size is too large; it may have 100 terms}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["(a+b+c+d+e)*(a+b+c+d+e)*(a+b+c+d+e)*(a+b+c+d+e)*(a+b+c+d+e)*(a+b+c+d+e)"]}) {
  return
}

// -----

// expected-error@+1 {{size n has no value; it must stand alone as some argument's dimension}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["2*n"]}) {
  return
}

// -----

// expected-error@+1 {{'devir.symbols' must be a dictionary}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["n"]}) attributes {devir.symbols = []} {
  return
}

// -----

// expected-error@+1 {{size n has no attribute 'maximum'; it takes min, max, example}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["n"]}) attributes {devir.symbols = {n = {maximum = 4}}} {
  return
}

// -----

// expected-error@+1 {{size n needs 0 <= min <= max, but they are 5 and 4}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["n"]}) attributes {devir.symbols = {n = {min = 5, max = 4}}} {
  return
}

// -----

// expected-error@+1 {{needs an integer of at most 64 bits}}
func.func @main(%x: tensor<?xf32> {devir.sizes = ["n"]}) attributes {devir.symbols = {n = {min = "1"}}} {
  return
}
