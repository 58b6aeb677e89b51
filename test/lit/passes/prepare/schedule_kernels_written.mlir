// RUN: devir-opt %s --lower-to-host --split-input-file --verify-diagnostics | FileCheck %s
// RUN: devir-opt %s --schedule-kernels --lower-to-host --split-input-file --verify-diagnostics | FileCheck %s

!t = tensor<64xf32, #devir.device<"cpu">>
// CHECK: arith.negf {{.*}} : vector<32xf32>
func.func @main(%x: !t) -> !t attributes {devir.cpu = "x86-64-v3"} {
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) {devir.schedule = {vector_width = 32}} : () -> !t
  return %0 : !t
}

// -----

!t = tensor<64xf32, #devir.device<"cpu">>
func.func @main(%x: !t) -> !t {
  // expected-error@+1 {{has vector_width = 3 in its schedule; use}}
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) {devir.schedule = {vector_width = 3}} : () -> !t
  return %0 : !t
}

// -----

!t = tensor<64xf32, #devir.device<"cpu">>
func.func @main(%x: !t) -> !t {
  // expected-error@+1 {{has nontemporal = 1 in its schedule; use false or true}}
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) {devir.schedule = {nontemporal = 1}} : () -> !t
  return %0 : !t
}

// -----

!t = tensor<64xf32, #devir.device<"cpu">>
func.func @main(%x: !t) -> !t {
  // expected-error@+1 {{has kernel = "transpose" in its schedule; use "loop_nest"}}
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) {devir.schedule = {kernel = "transpose"}} : () -> !t
  return %0 : !t
}

// -----

!t = tensor<64xf32, #devir.device<"cpu">>
func.func @main(%x: !t) -> !t {
  // expected-error@+1 {{has 'tile_rows' in its schedule, but its kernel takes only kernel, vector_loop, vector_width}}
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) {devir.schedule = {tile_rows = 4}} : () -> !t
  return %0 : !t
}

// -----

!t = tensor<64xf32, #devir.device<"cpu">>
func.func @main(%x: !t) -> !t {
  // expected-error@+1 {{needs the attribute 'devir.schedule' to be a dictionary}}
  %0 = "devir.fused"() ({
    %1 = "devir.neg"(%x) : (!t) -> !t
    "devir.yield"(%1) : (!t) -> ()
  }) {devir.schedule = 3} : () -> !t
  return %0 : !t
}
