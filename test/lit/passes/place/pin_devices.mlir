// RUN: devir-opt %s --pin-devices="device=cuda:0 device-map=a.b=cuda:1" | FileCheck %s
// RUN: not devir-opt %s --pin-devices="device=cuda:0 check" 2>&1 | FileCheck %s --check-prefix=MISMATCH
// RUN: not devir-opt %s --pin-devices=device-map=a.d=cpu 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// UNKNOWN: device_map names 'a.d', which is not a submodule; did you mean 'a.b'?

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
!open = tensor<4xf32>

func.func @main(%x: !host) -> !gpu {
  // CHECK: "devir.neg"{{.*}} -> {{.*}}"cuda:1"
  %0 = "devir.neg"(%x) : (!host) -> !open loc("a.b.c")
  // CHECK: "devir.abs"{{.*}} -> {{.*}}"cuda:0"
  %1 = "devir.abs"(%0) : (!open) -> !open loc("a.bc")
  %2 = "devir.copy"(%1) : (!open) -> !host
  // CHECK: "devir.exp"{{.*}} -> {{.*}}"cpu"
  %3 = "devir.exp"(%2) : (!host) -> !open
  // CHECK: "devir.add"{{.*}} -> {{.*}}"cuda:0"
  // MISMATCH: error: 'devir.add' op runs on cuda:0, but operand 1 is on cpu
  // MISMATCH: note: operand 0 is on cuda:0 because of device='cuda:0'
  // MISMATCH: note: operand 1 is on cpu because of this copy
  %4 = "devir.add"(%1, %3) : (!open, !open) -> !open
  %5 = "devir.copy"(%4) : (!open) -> !gpu
  return %5 : !gpu
}
