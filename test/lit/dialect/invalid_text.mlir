// What the reader refuses before MLIR sees it. Inputs/too_much.py writes the long cases.
// RUN: %python %S/Inputs/too_much.py | devir-opt --split-input-file --verify-diagnostics
// RUN: devir-opt %s --split-input-file --verify-diagnostics
// RUN: devir-opt %S/design_examples.mlir --emit-bytecode -o %t.whole
// RUN: head -c 200 %t.whole > %t.mlirbc
// RUN: not devir-opt %t.mlirbc 2>&1 | FileCheck %s

// CHECK: .mlirbc:0:0: error: cannot read this bytecode, which may be damaged

// expected-error@+1 {{this string is not UTF-8}}
module {} loc("\ff":1:1)

// -----

func.func @main(%x: tensor<4xf32> {devir.name = "devir.add"}) {
  // expected-error@+1 {{'devir.neg' op has only the generic form; write "devir.neg"(operands)}}
  %0 = devir.neg %x : tensor<4xf32>
  return
}

// -----

// expected-note@+1 {{prior use here}}
func.func @main(%x: tensor<4xf32>) {
  // expected-error@+1 {{expects different type than prior uses}}
  return %x : f64
}
