// RUN: devir-opt %s --lower-to-host --split-input-file --verify-diagnostics | FileCheck %s

!t = tensor<?xf32, #devir.device<"cpu">>

// CHECK-LABEL: @equal_regions_share_a_kernel
// CHECK: "devir.check"{{.*}}n must be at most 9
// CHECK: "devir_host.launch"{{.*}}kernel = @{{[a-z]*}}_kernels::@[[KERNEL:k[0-9a-z_]+]]
// CHECK: "devir_host.launch"{{.*}}kernel = @{{[a-z]*}}_kernels::@[[KERNEL]]
// CHECK: module @cpu_kernels
// CHECK: arith.negf {{.*}} : vector<8xf32>
// CHECK: func.func @[[KERNEL]](
// CHECK-NOT: func.func
func.func @equal_regions_share_a_kernel(%x: !t {devir.sizes = ["n"]}) -> !t
    attributes {devir.symbols = {n = {max = 9}}, devir.cpu = "x86-64-v3"} {
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) : () -> !t
  %2 = "devir.fused"() ({
    %3 = "devir.neg"(%0) : (!t) -> !t
    "devir.yield"(%3) : (!t) -> ()
  }) : () -> !t
  return %2 : !t
}

// -----

!t = tensor<4xf32, #devir.device<"cpu">>
func.func @not_fused(%x: !t) -> !t {
  // expected-error@+1 {{'devir.neg' op is not in a kernel; run --fuse first}}
  %0 = "devir.neg"(%x) : (!t) -> !t
  return %0 : !t
}

// -----

// expected-error@+1 {{a tensor has no definite device}}
func.func @open(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}

// -----

func.func @foreign(%x: f64) -> f64 {
  // expected-error@+1 {{'math.sqrt' op cannot be compiled; use devir ops for tensors}}
  %0 = math.sqrt %x : f64
  return %0 : f64
}

// -----

!t = tensor<4x4xf32, #devir.device<"cpu">>
func.func @not_packed(%x: !t) -> !t {
  %0 = "devir.fused"() ({
    // expected-error@+1 {{'devir.matmul' op has no kernel on cpu; run --decompose and --prepare-layouts before --fuse}}
    %1 = "devir.matmul"(%x, %x) : (!t, !t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) : () -> !t
  return %0 : !t
}

// -----

!t = tensor<4xf32, #devir.device<"cpu">>
func.func @copy_in_a_kernel(%x: !t) -> !t {
  %0 = "devir.fused"() ({
    // expected-error@+1 {{'devir.copy' op cannot be in a kernel}}
    %1 = "devir.copy"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) : () -> !t
  return %0 : !t
}
