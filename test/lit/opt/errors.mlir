// RUN: not devir-opt %s 2>&1 | FileCheck %s --strict-whitespace -DFILE=%s
// RUN: not devir-opt < %s 2>&1 | FileCheck %s --strict-whitespace -DFILE='<stdin>'

func.func @main(%x: tensor<4xf32>) -> tensor<5xf32> {
  //      CHECK:[[FILE]]:9:8: error: 'devir.neg' op has the result type
  // CHECK-NEXT:{{^}}  %0 = "devir.neg"(%x)
  // CHECK-NEXT:{{^}}       ^
  //  CHECK-NOT:Traceback
  %0 = "devir.neg"(%x) : (tensor<4xf32>) -> tensor<5xf32>
  return %0 : tensor<5xf32>
}
